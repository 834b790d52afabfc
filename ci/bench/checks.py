#!/usr/bin/env python3
"""Measure what the consensus checker and the default canary cost a unified worker.

The canary can be turned off, so two workers take turns, with it and without. The checker cannot, and both are smaller than
a shared machine's noise. So it also gives the share of the worker's CPU time in the threads that do this work: `sched`,
which has the checker and all the rest of scheduling, and `kv-copy`, which with no L2 has only the canary.

example:
  cargo build --release
  ci/bench/checks.py
"""

import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path

from servers import TOKEN_IDS, call, make_parser, server

# Streams, and the tokens that each generates.
LOADS = [(1, 256), (16, 64)]
CACHED_TOKENS = 1024


def thread_times(url: str) -> Counter[str]:
    """In nanoseconds, by thread name."""
    pid = json.loads(call(f"{url}/status"))["workers"][0]["pid"]
    times = Counter[str]()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        times[(thread / "comm").read_text().strip()] += int((thread / "schedstat").read_text().split()[0])
    return times


def rate(url: str, streams: int, prompt_tokens: int, tokens: int) -> float:
    prompts = [random.choices(TOKEN_IDS, k=prompt_tokens) for _ in range(streams)]
    start = time.perf_counter()
    call(f"{url}/generate", {"input_ids": prompts, "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}})
    return streams * tokens / (time.perf_counter() - start)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    with server(args, "decode") as checked, server(args, "decode", "--kv-canary=none") as unchecked:
        for url in checked, unchecked:
            rate(url, 1, CACHED_TOKENS, 1)
        for streams, tokens in LOADS:
            before, ratios = thread_times(checked), []
            for turn in range(args.rounds):
                rates = {url: rate(url, streams, 8, tokens) for url in (checked, unchecked)[:: (-1) ** turn]}
                ratios.append(rates[checked] / rates[unchecked])
            spent = thread_times(checked) - before
            shares = ", ".join(f"{name} {spent[name] / spent.total():.2%}" for name in ("sched", "kv-copy"))
            spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{streams} streams: rate with the canary over rate without {spread}; CPU time in {shares}")


if __name__ == "__main__":
    main()
