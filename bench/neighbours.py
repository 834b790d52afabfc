#!/usr/bin/env python3
"""Measure what costly neighbours do to an ordinary client of `baton up`.

The ordinary client streams one request after another: 32 new prompt tokens and 8 of output, in a body of 2 KB, and
every other one with a small schema. Each case runs it beside neighbours with costly requests, and beside as many with
ordinary requests that give the model the same work. Then the neighbours leave, and the cluster is watched until it is idle.

example:
  cargo build --release
  bench/neighbours.py --model-path FOLDER
"""

import argparse
import collections
import contextlib
import fcntl
import http.client
import itertools
import json
import math
import os
import random
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import costly
from costly import Call, Load, ordinary
from servers import call, make_parser, processes, server, status_field

CONTEXT = 32_768
# Memory for this many tokens is taken at the start, so that no growth is the KV pool's.
POOL = ["--max-total-tokens=4096", "--hicache-ratio=0"]
# The cluster is idle once it has used at most one clock tick in this time.
QUIET_SECONDS = 0.2
GIVE_UP_SECONDS = 10


@dataclass(frozen=True)
class Case:
    clients: int
    load: Load
    baseline: Load


def plain(rng: random.Random) -> Call:
    return Call(ordinary(rng))


def longer(rng: random.Random) -> Call:
    return Call(ordinary(rng, 250))


CASES = {
    "patterns": Case(4, lambda rng: Call(ordinary(rng, json_schema=costly.intersection(rng)), timeout=1), plain),
    "regex": Case(
        1, lambda rng: Call(ordinary(rng, n=128, regex="(abc ){10000}")), lambda rng: Call(ordinary(rng, n=128))
    ),
    "const": Case(
        1,
        lambda rng: Call(ordinary(rng, n=32, json_schema={"const": costly.word(rng, 200_000)})),
        lambda rng: Call(ordinary(rng, n=32)),
    ),
    "tokenize": Case(4, lambda _: Call(costly.long_texts(32), "/tokenize", timeout=1), plain),
    "unread": Case(
        4,
        lambda rng: Call(costly.scored(rng, 128), timeout=5, reads=False),
        lambda rng: Call(costly.scored(rng, 0), timeout=5, reads=False),
    ),
    "schemas": Case(32, lambda rng: Call(ordinary(rng, json_schema=costly.large_schema(rng))), plain),
    "history": Case(4, lambda rng: Call(ordinary(rng, frequency_penalty=1, json_schema=costly.SMALL_SCHEMA)), plain),
    "generated": Case(4, costly.generated, plain),
}
OTHERS = ["refusals", "full", "log", "storage"]


@dataclass
class Window:
    """What was seen while neighbours were at work."""

    first_tokens: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    failures: int = 0
    statuses: collections.Counter[str] = field(default_factory=collections.Counter)
    growth_mb: float = 0
    end_seconds: float = 0


def encode(request: Call) -> bytes:
    body = json.dumps(request.body, separators=(",", ":")).encode()
    head = f"POST {request.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def connect(url: str) -> socket.socket:
    return socket.create_connection(("127.0.0.1", urlsplit(url).port or 0), timeout=60)


def neighbour(url: str, requests: list[tuple[Call, bytes]], until: float, window: Window) -> None:
    for request, message in itertools.cycle(requests):
        if time.monotonic() >= until:
            return
        leaves, status = min(until, time.monotonic() + request.timeout), "left"
        with connect(url) as link, contextlib.suppress(TimeoutError, ConnectionError):
            link.sendall(message)
            while request.reads and (left := leaves - time.monotonic()) > 0:
                link.settimeout(left)
                if not (part := link.recv(1 << 20)):
                    break
                status = part[9:12].decode() if status == "left" else status
            if not request.reads:
                time.sleep(max(0, leaves - time.monotonic()))
        window.statuses[status] += 1


def ordinary_client(url: str, rng: random.Random, until: float, window: Window) -> None:
    for turn in itertools.count():
        if time.monotonic() >= until:
            return
        # With logprobs, every token has its event.
        body = ordinary(rng, stream=True, logprobs=0, json_schema=costly.SMALL_SCHEMA if turn % 2 else None)
        times, link = [time.monotonic()], http.client.HTTPConnection(urlsplit(url).netloc, timeout=GIVE_UP_SECONDS)
        try:
            link.request("POST", costly.COMPLETIONS, json.dumps(body).ljust(2048))
            times += [time.monotonic() for line in link.getresponse() if b'"token_logprobs":[-' in line]
        except TimeoutError:
            pass
        link.close()
        waits = [later - earlier for earlier, later in itertools.pairwise(times)]
        window.failures += not waits
        window.first_tokens += waits[:1] or [time.monotonic() - times[0]]
        window.gaps += waits[1:]


def descendants(process: Path) -> list[Path]:
    children: list[Path] = []
    with contextlib.suppress(OSError):
        for thread in (process / "task").iterdir():
            with contextlib.suppress(OSError):
                children += [Path("/proc", pid) for pid in (thread / "children").read_text().split()]
    return children + [it for child in children for it in descendants(child)]


class Cluster:
    def __init__(self, url: str) -> None:
        self.url, self.processes = url, processes(url)
        self.first_kib = {process: status_field(process, "VmRSS") for process in self.processes.values()}

    def growth_mb(self) -> float:
        """The most that a process has grown since the start. A worker's includes all of its grammars' processes."""
        growths = []
        for name, process in self.processes.items():
            kib = status_field(process, "VmHWM") - self.first_kib[process]
            for child in [] if name == "router" else descendants(process):
                with contextlib.suppress(OSError, IndexError):
                    kib += int((child / "smaps_rollup").read_text().split("\nPss_Anon:")[1].split()[0])
            growths.append(kib * 1024 / 1e6)
        return max(growths)

    def ticks(self) -> dict[Path, int]:
        ticks, router = {}, self.processes["router"]
        for process in [router, *descendants(router)]:
            with contextlib.suppress(OSError):
                ticks[process] = sum(map(int, (process / "stat").read_text().rsplit(")", 1)[1].split()[11:13]))
        return ticks

    def until_idle(self) -> float:
        began, last = time.monotonic(), self.ticks()
        while (waited := time.monotonic() - began) < GIVE_UP_SECONDS:
            time.sleep(QUIET_SECONDS)
            now = self.ticks()
            if now.keys() == last.keys() and sum(now.values()) - sum(last.values()) <= 1:
                return waited
            last = now
        return math.inf

    def measure(self, clients: int, load: Load, seconds: float, seed: int) -> Window:
        window, rng = Window(), random.Random(seed)
        # Made beforehand, so that this program takes little of the processor. Far more than a cache holds.
        calls = [[load(rng) for _ in range(max(4, 160 // clients))] for _ in range(clients)]
        requests = [[(request, encode(request)) for request in own] for own in calls]
        for process in self.processes.values():
            (process / "clear_refs").write_text("5")
        until = time.monotonic() + seconds
        threads = [threading.Thread(target=neighbour, args=(self.url, own, until, window)) for own in requests]
        threads.append(threading.Thread(target=ordinary_client, args=(self.url, rng, until - 0.5, window)))
        for thread in threads:
            thread.start()
        while (left := until - time.monotonic()) > 0:
            window.growth_mb = max(window.growth_mb, self.growth_mb())
            time.sleep(min(1, left))
        window.end_seconds = self.until_idle()
        for thread in threads:
            thread.join()
        window.growth_mb = max(window.growth_mb, self.growth_mb())
        return window


def p99(seconds: list[float]) -> float:
    return sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1] * 1e3 if seconds else math.inf


def report(name: str, window: Window, baseline: Window) -> None:
    pairs = {"first token": (window.first_tokens, baseline.first_tokens), "gap": (window.gaps, baseline.gaps)}
    ratios = [f"{what} {p99(a) / p99(b):.2f}x ({p99(a):.0f}/{p99(b):.0f} ms)" for what, (a, b) in pairs.items()]
    print(f"{name}: p99 {', '.join(ratios)}; grew {window.growth_mb:.0f} MB; idle after {window.end_seconds:.1f} s")
    counts = f"{len(window.first_tokens)}/{len(baseline.first_tokens)} ordinary requests, {window.failures} failed"
    print(f"    {counts}; neighbours: {dict(window.statuses)}", flush=True)


def refusal(url: str, message: bytes) -> tuple[float, str]:
    """Milliseconds from the last byte sent to the end of the reply, and the reply."""
    with connect(url) as link:
        link.sendall(message)
        sent, reply = time.monotonic(), http.client.HTTPResponse(link)
        reply.begin()
        text = f"{reply.status} {reply.read().decode()}"
        return (time.monotonic() - sent) * 1e3, text


def time_refusals(url: str) -> None:
    for name, (request, limit) in costly.oversized().items():
        took, reply = max(refusal(url, message) for message in [encode(request)] * 3)
        is_clear = reply.startswith("4") and limit in reply
        print(f"past the limit on {name}: {took:.0f} ms" + ("" if is_clear else f", but the reply is {reply:.200}"))


def time_full_worker(url: str, rng: random.Random) -> None:
    """The worker runs one request at a time, and a long answer keeps it full."""
    messages = [encode(Call(ordinary(rng, json_schema=costly.large_schema(rng)))) for _ in range(32)]
    with connect(url) as holder:
        holder.sendall(encode(Call(ordinary(rng, max_tokens=4000, stream=True))))
        holder.recv(1)
        replies: list[tuple[float, str]] = []
        threads = [threading.Thread(target=lambda it=it: replies.append(refusal(url, it))) for it in messages]
        for step in [threading.Thread.start, threading.Thread.join]:
            for thread in threads:
                step(thread)
    statuses = collections.Counter(reply[:3] for _, reply in replies)
    print(f"32 large schemas at once, to a full worker: {dict(statuses)}, the last after {max(replies)[0]:.0f} ms")


@contextlib.contextmanager
def with_long_context(model: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        for file in model.iterdir():
            if file.name != "config.json":
                Path(folder, file.name).symlink_to(file.resolve())
        config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextlib.contextmanager
def cluster(args: argparse.Namespace, *flags: str, log: int | None = None) -> Iterator[Cluster]:
    with open(os.dup(2) if log is None else log, "wb") as file, server(args, "up", *POOL, *flags, log=file) as url:
        started = Cluster(url)
        call(url + costly.COMPLETIONS, ordinary(random.Random(0), json_schema=costly.SMALL_SCHEMA))
        yield started


def run(args: argparse.Namespace) -> None:
    seeds, baselines = itertools.count(args.seed * 1000), {}

    def measure(on: Cluster, clients: int, load: Load) -> Window:
        return on.measure(clients, load, args.seconds, next(seeds))

    def baseline(on: Cluster, clients: int, load: Load) -> Window:
        if (clients, load) not in baselines:
            baselines[clients, load] = measure(on, clients, load)
        return baselines[clients, load]

    with cluster(args) as usual:
        beside_plain = baseline(usual, 4, plain)
        for name in filter(CASES.__contains__, args.cases):
            case = CASES[name]
            before = baseline(usual, case.clients, case.baseline)
            report(name, measure(usual, case.clients, case.load), before)
        if "refusals" in args.cases:
            time_refusals(usual.url)
    if "full" in args.cases:
        with cluster(args, "--max-running-requests=1", "--max-queued-requests=0") as small:
            time_full_worker(small.url, random.Random(args.seed))
    if "log" in args.cases:
        unread, log = os.pipe()
        fcntl.fcntl(log, fcntl.F_SETPIPE_SZ, 4096)
        with cluster(args, "--log-requests", log=log) as muted:
            report("log", measure(muted, 4, plain), beside_plain)
        os.close(unread)
    if "storage" in args.cases:
        flags = ["--hicache-write-policy=write_back", "--max-total-tokens=2048"]
        with tempfile.TemporaryDirectory() as folder, cluster(args, f"--hicache-storage={folder}", *flags) as stored:
            before = measure(stored, 4, longer)
            with next(Path(folder).rglob("ledger")).open() as ledger:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                report("storage", measure(stored, 4, longer), before)


def main() -> None:
    parser = make_parser(__doc__, "")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *OTHERS], default=[*CASES, *OTHERS])
    parser.add_argument("--seconds", type=float, default=10, help="for each case, and for each baseline")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if not Path(args.model_path, "config.json").exists():
        parser.error("--model-path must be a folder with SmolLM2-135M-Instruct, or a like checkpoint")
    with with_long_context(Path(args.model_path)) as args.model_path:
        run(args)


if __name__ == "__main__":
    main()
