#!/usr/bin/env python3
"""Compare the time to first token of a prefix that comes from L2, from L3 or from a peer with that of a cold one.

Each round has a new prompt. One worker computes it, which is the cold time, and stores it. A second restores it from the
store, and a third, given a hint, from the first. The second then has its L1 overwritten and restores it from L2. All
four answers must be equal. A folder's files are in the page cache.

example:
  cargo build --release
  bench/tiers.py                                   (L3 is a temporary folder)
  bench/tiers.py --store redis://127.0.0.1:6379
"""

import hashlib
import json
import random
import statistics
import struct
import sys
import tempfile
import time
from typing import Any

from servers import PAGE_TOKENS, TIMEOUT_SECONDS, TOKEN_IDS, call, make_parser, server

SOURCES = {"host": "L2", "storage": "L3", "peer": "a peer"}


def wait_for_metric(url: str, name: str, value: int) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while f"{name} {value}" not in call(f"{url}/metrics").splitlines():
        if time.monotonic() > deadline:
            sys.exit(f"{name} did not reach {value}")
        time.sleep(0.02)


def first_token(url: str, prompt: list[int], hints: object = None) -> tuple[float, Any]:
    """Times one request, and then waits for the copies that it caused."""
    sampling = {"max_new_tokens": 1, "temperature": 0}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "kv_hints": hints}
    start = time.perf_counter()
    reply = call(f"{url}/generate", body)
    seconds = time.perf_counter() - start
    wait_for_metric(url, "baton_kv_held_pages", 0)
    return seconds, json.loads(reply)["meta_info"]


def hint(holder: str, prompt: list[int]) -> object:
    digest, ids = b"", []
    for end in range(PAGE_TOKENS, len(prompt) + 1, PAGE_TOKENS):
        digest = hashlib.sha256(digest + struct.pack(f"<{PAGE_TOKENS}I", *prompt[end - PAGE_TOKENS : end])).digest()
        ids.append(int.from_bytes(digest[:8], "big"))
    control = json.loads(call(f"{holder}/status"))["workers"][0]["control"]
    payload = {"source_control_endpoint": f"tcp://{control}", "block_hashes": ids}
    action = {"action_id": "1", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload}
    return {"protocol_version": "0.1", "message_id": "1", "actions": [action]}


def describe(cold: float, *warm: float) -> str:
    parts = (f"{name} {took * 1e3:.1f} ms ({cold / took:.0f}x)" for name, took in zip(SOURCES.values(), warm))
    return f"cold {cold * 1e3:.0f} ms; from {', '.join(parts)}"


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--store", help="as for --hicache-storage")
    parser.add_argument("--pages", type=int, default=128, help=f"of {PAGE_TOKENS} tokens, in the prefix")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    tokens = args.pages * PAGE_TOKENS
    small_l1 = f"--max-total-tokens={tokens + PAGE_TOKENS}"
    times = []
    with (
        tempfile.TemporaryDirectory() as folder,
        server(args, "decode", f"--hicache-storage={args.store or folder}") as writer,
        server(args, "decode", f"--hicache-storage={args.store or folder}", small_l1, "--hicache-ratio=4") as reader,
        server(args, "decode", small_l1) as fetcher,
    ):
        # Once computed, it overwrites the reader's L1 from a lower tier.
        filler = random.choices(TOKEN_IDS, k=tokens + PAGE_TOKENS)
        first_token(reader, filler)
        for count in range(1, args.rounds + 1):
            prompt = random.choices(TOKEN_IDS, k=tokens + 1)
            cold, computed = first_token(writer, prompt)
            wait_for_metric(writer, "baton_storage_pages_written_total", count * args.pages)
            restored = {"storage": first_token(reader, prompt), "peer": first_token(fetcher, prompt, hint(writer, prompt))}
            first_token(reader, filler)
            restored["host"] = first_token(reader, prompt)
            for source, (_, reply) in restored.items():
                if computed["cached_tokens"] != 0 or reply["cached_tokens_details"][source] != tokens:
                    sys.exit(f"the prefix did not come from {SOURCES[source]}: {computed} {reply}")
                if computed["output_token_logprobs"] != reply["output_token_logprobs"]:
                    sys.exit(f"the answers differ: {computed} {reply}")
            times.append([cold, *(restored[source][0] for source in SOURCES)])
            print(f"round {count}: {describe(*times[-1])}")
    print(f"median: {describe(*map(statistics.median, zip(*times)))}")


if __name__ == "__main__":
    main()
