#!/usr/bin/env python3
"""Send a cluster many small requests, and show each process's memory and descriptors as it goes.

Every request has a connection and a salt of its own, and one client in ten leaves early. The pools are small, so they are
full before the first sample.

example:
  cargo build --release
  bench/soak.py
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from servers import call, make_parser, processes, server, status_field, tiny_model

CLIENTS = 16
SAMPLES = 5


def request(url: str, number: int) -> None:
    prompt = random.choices(range(3, 320), k=random.randint(1, 100))
    body = {"prompt": prompt, "cache_salt": str(number), "stream": number % 2 == 0, "logprobs": 1, "max_tokens": 8}
    if number % 10 == 9:
        with suppress(OSError):
            call(f"{url}/v1/completions", {**body, "max_tokens": 500}, timeout=0.01)
    else:
        call(f"{url}/v1/completions", body)


def main() -> None:
    parser = make_parser(__doc__, tiny_model())
    parser.add_argument("--requests", type=int, default=50_000)
    args = parser.parse_args()
    with server(args, "up", "--prefill=2", "--decode=2", "--max-total-tokens=4096", "--hicache-ratio=2") as url:
        folders, batch = processes(url), args.requests // SAMPLES
        print("requests", *(f"{name:>18}" for name in folders))
        for done in range(batch, args.requests + 1, batch):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(partial(request, url), range(done - batch, done)))
            time.sleep(1)
            loads = [(status_field(it, "VmRSS") / 1024, len(list((it / "fd").iterdir()))) for it in folders.values()]
            print(f"{done:8}", *(f"{memory:6.1f} MiB {count:3} fds" for memory, count in loads), flush=True)


if __name__ == "__main__":
    main()
