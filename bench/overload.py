#!/usr/bin/env python3
"""Offer a cluster multiples of its capacity, and measure the rate of completed requests.

Capacity is the rate with every slot kept full. Requests then arrive at random at each multiple of it, and one that is
refused does not come back. The multiples take turns, so that a noisy spell hits them all.

example:
  cargo build --release
  bench/overload.py
"""

import math
import statistics
import sys
from typing import Any

from servers import bench_serve, make_parser, server

SLOTS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 16
MULTIPLES = [1, 2, 10]
# The queue fills in this time, which is not measured.
RAMP_SECONDS = 4


def load(baton: str, url: str, *flags: str) -> dict[str, Any]:
    sizes = [f"--input-tokens={PROMPT_TOKENS}", f"--output-tokens={NEW_TOKENS}"]
    run: dict[str, Any] = bench_serve(baton, url, *sizes, *flags)["runs"][0]
    if errors := [cause for cause in run["failures"] if "answered 429" not in cause]:
        sys.exit(f"requests failed, and were not just refused: {errors}")
    return run


def capacity(baton: str, url: str) -> float:
    return float(load(baton, url, f"--concurrency={2 * SLOTS}", f"--requests={10 * SLOTS}")["requests_per_second"])


def offer(baton: str, url: str, rate: float, seconds: float) -> tuple[float, list[float]]:
    """Gives the rate of completions, and the time that each refusal took."""
    end = RAMP_SECONDS + seconds
    timelines = load(baton, url, f"--rate={rate}", f"--requests={math.ceil(rate * end) + 1}")["timelines"]
    served = sum(not it["error"] and RAMP_SECONDS <= it["ended"] < end for it in timelines)
    return served / seconds, [it["ended"] - it["sent"] for it in timelines if it["error"]]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="measured for each multiple in each round")
    args = parser.parse_args()
    with server(args, "up", f"--max-running-requests={SLOTS}", f"--max-queued-requests={SLOTS}") as url:
        base = capacity(args.baton, url)
        print(f"capacity: {base:.1f} requests a second")
        offered = [multiple * base for multiple in MULTIPLES]
        rounds = [[offer(args.baton, url, rate, args.seconds) for rate in offered] for _ in range(args.rounds)]
    rates = [statistics.mean(rate for rate, _ in results) for results in zip(*rounds)]
    for multiple, rate, results in zip(MULTIPLES, rates, zip(*rounds)):
        refusals = sorted(took for _, times in results for took in times)
        slow = f", 99% within {refusals[len(refusals) * 99 // 100] * 1e3:.0f} ms" if refusals else ""
        share = rate / max(base, *rates)
        print(f"{multiple}x: {rate:.1f} completed a second, {share:.0%} of the peak; {len(refusals)} refused{slow}")


if __name__ == "__main__":
    main()
