#!/usr/bin/env python3
"""Show how much of a hand-off's transfer is hidden behind prefill.

Pages pass through a relay that is slowed until the transfer alone takes half as long as the prefill. The times come from
the two workers' debug logs, which share this machine's clock.

example:
  cargo build --release
  bench/transfer_overlap.py
"""

import argparse
import json
import os
import random
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from servers import TOKEN_IDS, call, make_parser, server

HOST, RELAY_HOST = "127.0.0.1", "127.0.0.2"
# How much the relay may catch up after a late wake-up. An idle link saves up no more than this.
SLACK_SECONDS = 0.001


@dataclass
class Worker:
    url: str
    log: Path

    def last_line(self, text: str) -> str:
        return [line for line in self.log.read_text().splitlines() if text in line][-1]

    def last_time(self, text: str) -> float:
        return datetime.fromisoformat(self.last_line(text).split()[0]).timestamp()


@contextmanager
def worker(args: argparse.Namespace, role: str, *flags: str) -> Iterator[Worker]:
    with (
        tempfile.NamedTemporaryFile() as log,
        server(args, role, f"--threads={args.threads}", "--transport=tcp", *flags, log=log) as url,
    ):
        yield Worker(url, Path(log.name))


class Relay:
    """Stands at the prefill worker's advertised address, and paces all its connections together, as one link would."""

    def __init__(self, port: int) -> None:
        self.port, self.bytes_per_second, self.carried = port, float("inf"), 0
        self.busy_until, self.lock = 0.0, threading.Lock()
        self.listener = socket.create_server((RELAY_HOST, port))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self) -> None:
        while True:
            near, far = self.listener.accept()[0], socket.create_connection((HOST, self.port))
            for source, sink in (near, far), (far, near):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self.carry, args=(source, sink), daemon=True).start()

    def carry(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with self.lock:
                    start = max(self.busy_until, time.monotonic() - SLACK_SECONDS)
                    due = self.busy_until = start + len(data) / self.bytes_per_second
                    self.carried += len(data)
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)


@dataclass
class Times:
    """In seconds from the offer, which prefill makes as it starts to compute."""

    last_layer: float
    decode_starts: float
    first_token: float


def hand_off(prefill: Worker, decode: Worker, prompt: list[int]) -> Times:
    port = int(json.loads(call(f"{prefill.url}/status"))["workers"][0]["control"].rsplit(":", 1)[1])
    call(f"{decode.url}/flush_cache")
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1}}
    reply = call(f"{decode.url}/generate", {**body, "bootstrap_host": HOST, "bootstrap_port": port}, timeout=600)
    answered = time.time()
    if json.loads(reply)["meta_info"]["transferred_tokens"] != len(prompt) - 1:
        sys.exit(f"the hand-off failed:\n{decode.log.read_text()}")
    start = prefill.last_time("pages offered")
    return Times(
        prefill.last_time("pages ready") - start, decode.last_time("pages confirmed") - start, answered - start
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument(
        "--threads", type=int, default=max(1, len(os.sched_getaffinity(0)) // 2), help="for each worker"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rng = random.Random(1)
    os.environ["RUST_LOG"] = "baton=info,baton_transfer=debug"

    with worker(args, "prefill", f"--advertise-host={RELAY_HOST}") as prefill, worker(args, "decode") as decode:
        relay = Relay(int(prefill.last_line("serving KV pages").rsplit(":", 1)[1]))
        # The slowest of these sets the link's speed, so that noise does not flatter it.
        unhindered = [hand_off(prefill, decode, rng.choices(TOKEN_IDS, k=args.tokens)).last_layer for _ in range(3)]
        size = relay.carried / len(unhindered)
        relay.bytes_per_second = size / (max(unhindered) / 2)
        print(f"{size / 1e6:.1f} MB of KV over a link of {relay.bytes_per_second / 1e6:.1f} MB/s\n")
        print(
            "| Prefill | Transfer alone | Last layer to decode's start | Of the prefill | Last layer to first token |"
        )
        print("|---|---|---|---|---|")
        shares = []
        for _ in range(args.rounds):
            prompt = rng.choices(TOKEN_IDS, k=args.tokens)
            # The second time, prefill has the prompt cached.
            cold, alone = hand_off(prefill, decode, prompt), hand_off(prefill, decode, prompt)
            wait, answer = cold.decode_starts - cold.last_layer, cold.first_token - cold.last_layer
            shares.append(wait / cold.last_layer)
            cells = [f"{seconds * 1000:.0f} ms" for seconds in (cold.last_layer, alone.decode_starts, wait, answer)]
            print("|", " | ".join([*cells[:3], f"{shares[-1]:.1%}", cells[3]]), "|", flush=True)
        print(f"\nDecode starts {statistics.median(shares):.1%} of the prefill time after the last layer (median).")


if __name__ == "__main__":
    main()
