#!/usr/bin/env python3
"""Move scattered KV pages between two processes over loopback TCP: Baton, NIXL, Mooncake and plain sockets, in one run.

Baton checks every tile inside the timed part. The others' bytes are checked afterwards, off the clock. The engines take
turns for several passes, so that a noisy spell hits them all. "wire" is loopback traffic over payload: near 1 means that
the bytes really crossed the network stack. Baton's shared memory is there for scale, and crosses no network.

Mooncake listens on every address, so the script always moves itself into a new network namespace that has only lo.

example:
  cargo build --release
  pip install --no-deps numpy mooncake-transfer-engine-non-cuda nixl-cu12
  apt-get install libibverbs1 iproute2   # Mooncake links libibverbs even for TCP
  bench/transfer.py
"""

import argparse
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
HOST = "127.0.0.1"
# One layer of a page of SmolLM2-135M, which has 30: three tiles with their trailers.
LAYER_BYTES = 3 * 4160
BLOCKS_IN_A_CALL = 1024
TIMEOUT_SECONDS = 120

# An operation, its median GB/s, and loopback traffic over payload.
Result = tuple[str, float, float]


class Pool:
    """Blocks in random order, with a gap after each so that none can be merged."""

    def __init__(self, block: int, total: int, seed: int) -> None:
        self.block, self.count = block, total // block
        self.data = np.ones(2 * self.count * block, np.uint8)
        self.base = self.data.ctypes.data
        self.rng = np.random.default_rng(seed)
        offsets = (self.rng.permutation(self.count) * 2 * block).tolist()
        self.addresses = [self.base + offset for offset in offsets]
        self.views = [self.data[offset : offset + block] for offset in offsets]

    def fill(self) -> None:
        """Give every block new, distinct contents."""
        pattern = self.rng.integers(0, 2**63, self.block // 8, np.uint64)
        for index, view in enumerate(self.views):
            np.add(pattern, index, out=view.view(np.uint64))

    def checksum(self) -> int:
        crc = 0
        for view in self.views:
            crc = zlib.crc32(view.data, crc)
        return crc


class Mooncake:
    operations = ("read", "write")

    def __init__(self, name: str, pool: Pool) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS=HOST)
        os.environ.setdefault("MC_LOG_LEVEL", "ERROR")
        from mooncake.engine import TransferEngine

        self.pool, self.engine = pool, TransferEngine()
        require(self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0, f"Mooncake's {name} did not start")
        require(self.engine.register_memory(pool.base, pool.data.size) == 0, "Mooncake refused the memory")

    def address(self) -> Any:
        return f"{HOST}:{self.engine.get_rpc_port()}"

    def connect(self, address: Any, blocks: list[int]) -> None:
        self.peer, self.remote = address, blocks

    def move(self, operation: str) -> None:
        call = getattr(self.engine, f"batch_transfer_sync_{operation}")
        for first in range(0, self.pool.count, BLOCKS_IN_A_CALL):
            part = slice(first, first + BLOCKS_IN_A_CALL)
            local = self.pool.addresses[part]
            require(call(self.peer, local, self.remote[part], [self.pool.block] * len(local)) == 0, "Mooncake failed")


class Nixl:
    operations = ("read", "write")

    def __init__(self, name: str, pool: Pool) -> None:
        # Left alone, UCX may pick shared memory between local processes.
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        from nixl_cu12 import nixl_agent, nixl_agent_config

        # Only the passive side needs a progress thread; the other polls.
        config = nixl_agent_config(enable_prog_thread=name == "target", backends=["UCX"])
        self.pool, self.agent = pool, nixl_agent(name, config)
        self.agent.register_memory([(pool.base, pool.data.size, 0, "")], "DRAM")

    def address(self) -> Any:
        return self.agent.get_agent_metadata()

    def connect(self, address: Any, blocks: list[int]) -> None:
        def prepare(owner: str, blocks: list[int]) -> Any:
            return self.agent.prep_xfer_dlist(owner, [(block, self.pool.block, 0) for block in blocks], "DRAM")

        self.remote = prepare(self.agent.add_remote_agent(address), blocks)
        self.local = prepare("NIXL_INIT_AGENT", self.pool.addresses)

    def move(self, operation: str) -> None:
        for first in range(0, self.pool.count, BLOCKS_IN_A_CALL):
            ids = np.arange(first, min(first + BLOCKS_IN_A_CALL, self.pool.count), dtype=np.int32)
            handle = self.agent.make_prepped_xfer(operation.upper(), self.local, ids, self.remote, ids)
            state = self.agent.transfer(handle)
            while state == "PROC":
                state = self.agent.check_xfer_state(handle)
            self.agent.release_xfer_handle(handle)
            require(state == "DONE", f"NIXL returned {state}")


class Sockets:
    """Vectored calls, no framing and no checks."""

    operations = ("write",)
    connections = 1

    def __init__(self, name: str, pool: Pool) -> None:
        self.pool, self.threads = pool, ThreadPoolExecutor(self.connections)
        self.streams: list[socket.socket] = []

    def address(self) -> Any:
        self.listener = socket.create_server((HOST, 0))
        return self.listener.getsockname()

    def connect(self, address: Any, blocks: list[int]) -> None:
        self.streams = [socket.create_connection(address) for _ in range(self.connections)]

    def pump(self, call: Callable[[int, list[Any]], int], lane: int) -> None:
        views, size, done = self.pool.views[lane :: self.connections], self.pool.block, 0
        while done < len(views) * size:
            index, skip = divmod(done, size)
            moved = call(self.streams[lane].fileno(), [views[index][skip:], *views[index + 1 : index + 64]])
            require(moved > 0, "the connection closed")
            done += moved

    def move(self, operation: str) -> None:
        list(self.threads.map(partial(self.pump, os.writev), range(self.connections)))
        self.streams[0].recv(1)

    def receive(self) -> None:
        self.streams = self.streams or [self.listener.accept()[0] for _ in range(self.connections)]
        list(self.threads.map(partial(self.pump, os.readv), range(self.connections)))
        self.streams[0].send(b"k")


class FourSockets(Sockets):
    """As many connections as Baton uses for a large read."""

    connections = 4


PEERS: dict[str, type[Sockets | Nixl | Mooncake]] = {
    "sockets-1": Sockets,
    "sockets-4": FourSockets,
    "nixl": Nixl,
    "mooncake": Mooncake,
}
ENGINES = ["baton-tcp", "baton-quic", "baton-shm", *PEERS]


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(otherwise)


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[0]) for line in lines if line.strip().startswith("lo:"))


def target(kind: str, block: int, args: argparse.Namespace, pipe: Connection) -> None:
    pool = Pool(block, args.mib << 20, seed=2)
    engine = PEERS[kind]("target", pool)
    pipe.send((engine.address(), pool.addresses))
    while True:
        request = pipe.recv()
        pipe.send(getattr(engine if request == "receive" else pool, request)())


def initiator(kind: str, block: int, args: argparse.Namespace, pipe: Connection, results: Connection) -> None:
    def ask(request: str) -> Any:
        pipe.send(request)
        return pipe.recv()

    pool = Pool(block, args.mib << 20, seed=1)
    engine = PEERS[kind]("initiator", pool)
    engine.connect(*pipe.recv())
    size, measured = pool.count * block, []
    for operation in engine.operations:
        rates = []
        for _ in range(1 + args.rounds):
            pool.fill() if operation == "write" else ask("fill")
            if isinstance(engine, Sockets):
                pipe.send("receive")
            before, start = loopback_bytes(), time.perf_counter()
            engine.move(operation)
            rates.append(size / (time.perf_counter() - start) / 1e9)
            wire = (loopback_bytes() - before) / size
            if isinstance(engine, Sockets):
                pipe.recv()
            require(ask("checksum") == pool.checksum(), f"{kind} moved the wrong bytes")
        # The first round warms up.
        measured.append((operation, statistics.median(rates[1:]), wire))
    results.send(measured)


def measure_peer(kind: str, layers: int, args: argparse.Namespace) -> list[Result]:
    spawn, block = multiprocessing.get_context("spawn"), layers * LAYER_BYTES
    (near, far), (results, sender) = spawn.Pipe(), spawn.Pipe()
    sides = [
        spawn.Process(target=initiator, args=(kind, block, args, near, sender)),
        spawn.Process(target=target, args=(kind, block, args, far)),
    ]
    for side in sides:
        side.start()
    try:
        multiprocessing.connection.wait([results, *(side.sentinel for side in sides)], TIMEOUT_SECONDS)
        require(results.poll(), f"{kind} failed or timed out")
        return list(results.recv())
    finally:
        for side in sides:
            side.kill()
            side.join()


def measure_baton(transport: str, layers: int, args: argparse.Namespace) -> list[Result]:
    flags = [f"--transport={transport}", f"--layers={layers}", f"--mib={args.mib}", f"--rounds={args.rounds}"]
    before = loopback_bytes()
    output = subprocess.check_output([args.baton, "bench", "transfer", "--json", *flags], timeout=TIMEOUT_SECONDS)
    report = json.loads(output)
    require(report["run_bytes"] == layers * LAYER_BYTES, "Baton's runs are not the size of the others' blocks")
    return [("read", report["gigabytes_per_second"], (loopback_bytes() - before) / report["bytes"] / (1 + args.rounds))]


def isolate(isolated: bool) -> None:
    if not isolated:
        user = ["--map-root-user"] if os.geteuid() else []
        os.execvp("unshare", ["unshare", "--net", *user, sys.executable, *sys.argv, "--isolated"])
    require([name for _, name in socket.if_nameindex()] == ["lo"], "this network namespace has more than lo")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--baton", default=ROOT / "target/release/baton")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--layers", nargs="+", type=int, default=[30, 1], help="in a block: 30 is a page, 1 is 12 KiB")
    parser.add_argument("--mib", type=int, default=256, help="payload of a round")
    parser.add_argument("--rounds", type=int, default=5, help="in each pass, after one to warm up")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    isolate(args.isolated)

    print("| Block | Engine | Median GB/s | Each pass | Wire | Baton over TCP is |\n|---|---|---|---|---|---|")
    for layers in args.layers:
        passes: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for engine in args.engines * args.passes:
            measure = measure_peer if engine in PEERS else measure_baton
            for operation, rate, wire in measure(engine.removeprefix("baton-"), layers, args):
                passes[f"{engine} {operation}"].append((rate, wire))
        medians = {name: statistics.median(rate for rate, _ in results) for name, results in passes.items()}
        for name, results in passes.items():
            each = ", ".join(f"{rate:.2f}" for rate, _ in results)
            ratio = f"{medians['baton-tcp read'] / medians[name]:.2f}x" if "baton-tcp read" in medians else ""
            block = f"{layers * LAYER_BYTES / 1024:.0f} KiB"
            print(f"| {block} | {name} | {medians[name]:.2f} | {each} | {results[-1][1]:.2f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
