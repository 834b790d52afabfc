#!/usr/bin/env python3
"""Measure what the checks of pages and the consensus checker cost a unified worker.

The canary can be turned off, so two workers take turns, with it and without. The rest cannot, and all are smaller than
a shared machine's noise. So it also gives the share of the worker's CPU time in the threads that do this work: `sched`,
which has the checker and all the rest of scheduling, and `kv-check`, which has the canary and every other check of L1.

example:
  cargo build --release
  bench/checks.py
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
# Conversations, their history, and the tokens of each question and of each answer.
TURNS = [(1, 2048, 32, 64), (4, 1024, 32, 64), (1, 2048, 32, 1)]


def thread_times(url: str) -> Counter[str]:
    """Processor time in nanoseconds, by thread name."""
    pid = json.loads(call(f"{url}/status"))["workers"][0]["pid"]
    times = Counter[str]()
    for thread in Path(f"/proc/{pid}/task").iterdir():
        times[(thread / "comm").read_text().strip()] += int((thread / "schedstat").read_text().split()[0])
    return times


def shares(spent: Counter[str]) -> str:
    return "CPU time in " + ", ".join(f"{name} {spent[name] / spent.total():.2%}" for name in ("sched", "kv-check"))


def generate(url: str, prompts: list[list[int]], tokens: int) -> list[list[int]]:
    body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}
    return [reply["output_ids"] for reply in json.loads(call(f"{url}/generate", body))]


def rate(url: str, streams: int, prompt_tokens: int, tokens: int) -> float:
    prompts = [random.choices(TOKEN_IDS, k=prompt_tokens) for _ in range(streams)]
    start = time.perf_counter()
    generate(url, prompts, tokens)
    return streams * tokens / (time.perf_counter() - start)


def cached_turns(url: str, rounds: int, conversations: int, history: int, question: int, answer: int) -> Counter[str]:
    histories = [random.choices(TOKEN_IDS, k=history) for _ in range(conversations)]
    generate(url, histories, 1)
    before = thread_times(url)
    for _ in range(rounds):
        prompts = [tokens + random.choices(TOKEN_IDS, k=question) for tokens in histories]
        histories = [prompt + output for prompt, output in zip(prompts, generate(url, prompts, answer), strict=True)]
    return thread_times(url) - before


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
            spread = f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{streams} streams: rate with the canary over rate without {spread}; {shares(spent)}")
        for turn_shape in TURNS:
            spent = cached_turns(checked, args.rounds, *turn_shape)
            print("{} conversations of {} cached tokens, {} new and {} generated:".format(*turn_shape), shares(spent))


if __name__ == "__main__":
    main()
