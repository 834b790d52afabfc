#!/usr/bin/env python3
"""Replay the start of a Mooncake trace on two prefill and two decode workers, and compare hit rates.

Each of the trace's 512-token blocks becomes one small page of fixed tokens, which keeps the pattern of sharing. Requests
are sent in the trace's order, a few at a time, without its pauses. It fails if the first setup does not reach 90% of the
hit rate of an unlimited cache, or if any answer differs between setups.

example:
  cargo build --release
  bench/replay_trace.py conversation_trace.jsonl
"""

import argparse
import itertools
import json
import math
import random
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from servers import call, make_parser, positive, server, tiny_model

TRACE_BLOCK_TOKENS = 512
# Ordinary tokens in the tiny model's vocabulary.
TOKEN_IDS = range(3, 320)
TIERS = ["device", "host", "peer", "storage"]
GOAL = 0.9
# Each setup is a routing policy and a number of cache tiers. Only cache_aware sends hints.
SETUPS = [("cache_aware", 3), ("round_robin", 3), ("cache_aware", 2), ("round_robin", 2), ("round_robin", 1)]


@dataclass
class Request:
    blocks: list[int]
    output_length: int

    def body(self, block_tokens: int) -> dict[str, Any]:
        tokens = [token for block in self.blocks for token in random.Random(block).choices(TOKEN_IDS, k=block_tokens)]
        new_tokens = math.ceil(self.output_length * block_tokens / TRACE_BLOCK_TOKENS)
        sampling = {"max_new_tokens": max(new_tokens, 1), "temperature": 0, "ignore_eos": True}
        # A prompt's last token is always computed. With this one after them, every block can be a hit.
        return {"input_ids": [*tokens, TOKEN_IDS[0]], "sampling_params": sampling, "return_logprob": True}


def read_trace(path: Path, count: int) -> list[Request]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            rows = [json.loads(line) for line in itertools.islice(filter(str.strip, file), count)]
        requests = [Request([int(block) for block in row["hash_ids"]], int(row["output_length"])) for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} cannot be read as lines of JSON with hash_ids and output_length: {error!r}")
    if len(requests) < count:
        sys.exit(f"{path} has only {len(requests)} requests")
    return requests


def unlimited_cache(requests: list[Request]) -> tuple[int, int]:
    """The blocks that it would supply, if each request came after the last had ended, and those that it would hold."""
    held: set[int] = set()
    hits = 0
    for request in requests:
        hits += len(list(itertools.takewhile(held.__contains__, request.blocks)))
        held.update(request.blocks)
    return hits, len(held)


@contextmanager
def cluster(args: argparse.Namespace, policy: str, tiers: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as store:
        flags = ["--prefill=2", "--decode=2", f"--policy={policy}", "--device=cpu", f"--page-size={args.block_tokens}"]
        flags += ["--handoff=always", f"--max-total-tokens={args.l1_blocks * args.block_tokens}"]
        flags += [f"--hicache-ratio={args.l2_blocks / args.l1_blocks}"] if tiers >= 2 else []
        flags += [f"--hicache-storage={store}"] if tiers >= 3 else []
        with server(args, "up", *flags) as url:
            yield url


def replay(url: str, bodies: list[dict[str, Any]], concurrency: int) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(lambda body: json.loads(call(url + "/generate", body))["meta_info"], bodies))


def busiest_share(url: str, requests: int) -> float:
    counts = re.findall(r"^baton_router_worker_requests_total\S+ (\d+)$", call(url + "/metrics"), re.MULTILINE)
    return max(map(int, counts)) / requests


def main() -> None:
    parser = make_parser(__doc__, tiny_model())
    parser.add_argument("trace", type=Path, help="from FAST25-release/traces in kvcache-ai/Mooncake")
    parser.add_argument("--requests", type=positive, default=2000)
    parser.add_argument("--concurrency", type=positive, default=4)
    parser.add_argument("--block-tokens", type=int, choices=[4, 8, 16, 32, 64], default=8, help="also the page size")
    parser.add_argument("--l1-blocks", type=positive, default=512, help="of each worker")
    parser.add_argument("--l2-blocks", type=positive, default=3072, help="of each worker")
    args = parser.parse_args()

    requests = read_trace(args.trace, args.requests)
    bodies = [request.body(args.block_tokens) for request in requests]
    prompt_tokens = sum(len(body["input_ids"]) for body in bodies)
    hits, working_set = unlimited_cache(requests)
    if hits == 0:
        sys.exit("these requests share nothing; replay more of them")
    unlimited = hits * args.block_tokens / prompt_tokens
    print(f"{len(requests)} requests, {prompt_tokens} prompt tokens, {working_set} distinct blocks")
    print(f"Each worker has {args.l1_blocks} blocks in L1 and {args.l2_blocks} in L2")
    print(f"An unlimited cache has a hit rate of {unlimited:.1%}\n")
    print("| Policy | Tiers | Hit rate | Of unlimited | L1 | L2 | Peer | L3 | Busiest worker | Seconds |")
    print("|---" * 10 + "|", flush=True)

    reached, answers = [], []
    for policy, tiers in SETUPS:
        with cluster(args, policy, tiers) as url:
            began = time.monotonic()
            replies = replay(url, bodies, args.concurrency)
            seconds, busiest = time.monotonic() - began, busiest_share(url, len(bodies))
        rates = [sum(reply["cached_tokens_details"][tier] for reply in replies) / prompt_tokens for tier in TIERS]
        reached.append(sum(rates) / unlimited)
        answers.append([reply["output_token_logprobs"] for reply in replies])
        shares = [f"{share:.1%}" for share in [sum(rates), reached[-1], *rates, busiest]]
        cells = [f"`{policy}`", ", ".join(["L1", "L2", "L3"][:tiers]), *shares, f"{seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)

    if any(answer != answers[0] for answer in answers):
        sys.exit("the setups gave different tokens or logprobs")
    print("\nEvery setup gave the same tokens and logprobs")
    if reached[0] < GOAL:
        sys.exit(f"with every tier and hints, the hit rate is under {GOAL:.0%} of an unlimited cache's")


if __name__ == "__main__":
    main()
