#!/usr/bin/env python3
"""Measure what a tenant's flood does to another tenant of `baton up`, and what traces and limits cost.

example:
  cargo build --release
  bench/sharing.py
"""

import argparse
import contextlib
import http.client
import http.server
import json
import math
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from servers import (
    TIMEOUT_SECONDS,
    TOKEN_IDS,
    figure,
    make_parser,
    markdown,
    positive,
    server,
    status_field,
)

KEYS = {"quiet": "a-key-of-the-quiet-tenant-1", "flood": "a-key-of-the-flooding-tenant-2"}
CHUNK_TOKENS = 512
PREFIX_TOKENS = 512
# Clients, and the tokens of each prompt and answer. Either flood has far more than the pool holds.
FLOODS = {"Long prompts": (32, 1024, 1), "Long answers": (96, 64, 400)}


def tokens(count: int) -> list[int]:
    return random.choices(TOKEN_IDS, k=count)


def connect(url: str) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)


def post(link: http.client.HTTPConnection, tenant: str, prompt: list[int], output: int) -> Any:
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": output, "ignore_eos": True}}
    link.request("POST", "/generate", json.dumps(body), {"Authorization": f"Bearer {KEYS[tenant]}"})
    return json.load(link.getresponse())["meta_info"]


def first_tokens(url: str, prefix: list[int], new: int, count: int) -> tuple[list[float], int]:
    """The quiet tenant's times to a first token, in order of length, and the least of its prefix that was cached."""
    times, cached = [], len(prefix)
    with contextlib.closing(connect(url)) as link:
        for _ in range(count):
            time.sleep(random.uniform(0, 0.2))
            began = time.monotonic()
            cached = min(cached, post(link, "quiet", prefix + tokens(new), 1)["cached_tokens"])
            times.append(time.monotonic() - began)
    return sorted(times), cached


@contextlib.contextmanager
def flood(url: str, clients: int, prompt: int, output: int) -> Iterator[None]:
    links, stop = [connect(url) for _ in range(clients)], threading.Event()

    def send(link: http.client.HTTPConnection) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):
            while not stop.is_set():
                post(link, "flood", tokens(prompt), output)

    threads = [threading.Thread(target=send, args=(link,), daemon=True) for link in links]
    for thread in threads:
        thread.start()
    time.sleep(8)
    yield
    assert all(thread.is_alive() for thread in threads), "a client of the flood has failed"
    stop.set()
    for link in links:
        link.sock.shutdown(2)


def p99(times: list[float]) -> float:
    return times[math.ceil(0.99 * len(times)) - 1] * 1e3


def fairness(args: argparse.Namespace, tenants: Path) -> str:
    rows, prefix = [], tokens(PREFIX_TOKENS)
    with server(args, "up", f"--tenants={tenants}", "--max-total-tokens=8192", *args.flags.split()) as url:
        step = statistics.median(first_tokens(url, [], CHUNK_TOKENS, 5)[0]) * 1e3
        first_tokens(url, prefix, 1, 1)
        alone = {new: p99(first_tokens(url, prefix, new, args.requests)[0]) for new in (32, 512)}
        for name, load in FLOODS.items():
            with flood(url, *load):
                for new, usual in alone.items():
                    times, cached = first_tokens(url, prefix, new, args.requests)
                    figures = usual, statistics.median(times) * 1e3, p99(times), 2 * usual + step
                    rows.append([name, str(new), *map(figure, figures), f"{cached} of {PREFIX_TOKENS}"])
    header = ["Flood", "New tokens", "p99 alone, ms", "Median", "p99", "Twice alone, plus a step", "Prefix cached"]
    return markdown(header, rows)


class Sink(http.server.BaseHTTPRequestHandler):
    received = 0

    def do_POST(self) -> None:
        Sink.received += len(self.rfile.read(int(self.headers["content-length"])))
        self.send_response_only(200)
        self.end_headers()


def processor_seconds(url: str) -> tuple[float, float]:
    """The time that the router has used, and that all of the cluster has."""
    with contextlib.closing(connect(url)) as link:
        link.request("GET", "/status", headers={"Authorization": f"Bearer {KEYS['quiet']}"})
        workers = [Path(f"/proc/{it['pid']}") for it in json.load(link.getresponse())["workers"]]
    processes = [Path(f"/proc/{status_field(workers[0], 'PPid')}"), *workers]
    used = [
        sum(int(it.read_text().split()[0]) for it in process.glob("task/*/schedstat")) / 1e9 for process in processes
    ]
    return used[0], sum(used)


def short_requests(url: str) -> None:
    with contextlib.closing(connect(url)) as link:
        for _ in range(8):
            post(link, "quiet", tokens(32), 8)


def costs(args: argparse.Namespace, tenants: Path, limited: Path) -> str:
    """Each cluster in turn gets 128 short requests, 16 at a time, in each of ten rounds."""
    with http.server.HTTPServer(("127.0.0.1", 0), Sink) as sink, contextlib.ExitStack() as stack:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        traced = f"--otlp-traces-endpoint=http://127.0.0.1:{sink.server_port}/v1/traces"
        flags = {
            "Neither": [f"--tenants={tenants}"],
            "Traces": [f"--tenants={tenants}", traced],
            "Limits": [f"--tenants={limited}"],
        }
        urls = {name: stack.enter_context(server(args, "up", *own)) for name, own in flags.items()}
        before, times = (
            {name: processor_seconds(url) for name, url in urls.items()},
            {name: list[float]() for name in urls},
        )
        for _ in range(10):
            for name in random.sample(list(urls), len(urls)):
                began = time.monotonic()
                with ThreadPoolExecutor(16) as pool:
                    list(pool.map(short_requests, [urls[name]] * 16))
                times[name].append(time.monotonic() - began)
        rows = []
        for name, url in urls.items():
            router, whole = ((now - then) / 1280 * 1e3 for now, then in zip(processor_seconds(url), before[name]))
            ratio = statistics.median(own / plain for own, plain in zip(times[name], times["Neither"]))
            rows.append([name, f"{ratio:.3f}", f"{router:.3f}", figure(whole)])
    assert Sink.received, "no span arrived"
    return markdown(
        ["With", "Time, against neither", "Router's processor time for a request, ms", "The cluster's"], rows
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=["flood", "costs"], default=["flood", "costs"])
    parser.add_argument("--requests", type=positive, default=40, help="of the quiet tenant, for each row")
    parser.add_argument("--flags", default="", help="more flags for the flooded cluster, as in --flags=--prefill=0")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tenants, limited = Path(folder, "tenants"), Path(folder, "limited")
        tenants.write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        limited.write_text(f"{tenants.read_text()}* limits requests-per-minute=1000000 tokens-per-minute=100000000\n")
        if "flood" in args.parts:
            print(fairness(args, tenants), end="\n\n", flush=True)
        if "costs" in args.parts:
            print(costs(args, tenants, limited))


if __name__ == "__main__":
    main()
