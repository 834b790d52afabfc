#!/usr/bin/env python3
"""Offer a cluster multiples of its capacity, and measure the rate of completed requests.

Capacity is the rate with every slot kept full. Requests then arrive at random at each multiple of it, and one that is
refused does not come back. The multiples take turns, so that a noisy spell hits them all.

example:
  cargo build --release
  ci/bench/overload.py
"""

import random
import statistics
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from servers import TOKEN_IDS, call, make_parser, server

SLOTS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 16
MULTIPLES = [1, 2, 10]
# The queue fills in this time, which is not measured.
RAMP_SECONDS = 4


@dataclass(frozen=True)
class Outcome:
    sent: float
    ended: float
    is_served: bool


def request(url: str) -> Outcome:
    sampling = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    sent, is_served = time.monotonic(), True
    try:
        call(f"{url}/generate", {"input_ids": random.choices(TOKEN_IDS, k=PROMPT_TOKENS), "sampling_params": sampling})
    except urllib.error.HTTPError as error:
        if error.code != 429:
            raise
        is_served = False
    return Outcome(sent, time.monotonic(), is_served)


def capacity(url: str) -> float:
    start = time.monotonic()
    with ThreadPoolExecutor(2 * SLOTS) as pool:
        served = sum(outcome.is_served for outcome in pool.map(request, [url] * 10 * SLOTS))
    return served / (time.monotonic() - start)


def offer(url: str, rate: float, seconds: float) -> tuple[float, list[float]]:
    """Gives the rate of completions, and the time that each refusal took."""
    due, futures = time.monotonic(), []
    start, end = due + RAMP_SECONDS, due + RAMP_SECONDS + seconds
    with ThreadPoolExecutor(8 * SLOTS) as pool:
        while due < end:
            time.sleep(max(0, due - time.monotonic()))
            futures.append(pool.submit(request, url))
            due += random.expovariate(rate)
    outcomes = [future.result() for future in futures]
    served = sum(it.is_served and start <= it.ended < end for it in outcomes)
    return served / seconds, [it.ended - it.sent for it in outcomes if not it.is_served]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="measured for each multiple in each round")
    args = parser.parse_args()
    with server(args, "up", f"--max-running-requests={SLOTS}", f"--max-queued-requests={SLOTS}") as url:
        base = capacity(url)
        print(f"capacity: {base:.1f} requests a second")
        rounds = [[offer(url, multiple * base, args.seconds) for multiple in MULTIPLES] for _ in range(args.rounds)]
    rates = [statistics.mean(rate for rate, _ in results) for results in zip(*rounds)]
    for multiple, rate, results in zip(MULTIPLES, rates, zip(*rounds)):
        refusals = sorted(took for _, times in results for took in times)
        slow = f", 99% within {refusals[len(refusals) * 99 // 100] * 1e3:.0f} ms" if refusals else ""
        share = rate / max(base, *rates)
        print(f"{multiple}x: {rate:.1f} completed a second, {share:.0%} of the peak; {len(refusals)} refused{slow}")


if __name__ == "__main__":
    main()
