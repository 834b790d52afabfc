#!/usr/bin/env python3
"""Compare the time to first token of a prefix that is restored from L3 with that of a cold one.

Each round has one worker compute a new prompt and store it. A second worker, with its L1 and L2 emptied, then answers
the same prompt. The two answers must be equal. A folder's files are in the page cache.

example:
  cargo build --release
  ci/bench/storage.py                                   (a temporary folder)
  ci/bench/storage.py --store redis://127.0.0.1:6379
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Ordinary tokens in SmolLM2's vocabulary and in any larger one.
TOKEN_IDS = range(1000, 30000)
PAGE_TOKENS = 16
PATIENCE_SECONDS = 120


@contextmanager
def worker(args: argparse.Namespace, store: str) -> Iterator[str]:
    command = [args.baton, "decode", f"--model-path={args.model_path}", f"--hicache-storage={store}", "--port=0"]
    command += ["--disaggregation-bootstrap-port=0", f"--page-size={PAGE_TOKENS}", "--log-level=warn"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = process.stdout.readline() if process.stdout else ""
            if not line.startswith("listening on "):
                sys.exit("the worker did not start")
            yield line.split()[-1]
        finally:
            process.terminate()


def call(url: str, body: object = None) -> str:
    data = None if body is None else json.dumps(body).encode()
    with HTTP.open(url, data, timeout=PATIENCE_SECONDS) as response:
        return str(response.read().decode())


def first_token(url: str, prompt: list[int]) -> tuple[float, Any]:
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}
    start = time.perf_counter()
    reply = call(f"{url}/generate", body)
    return time.perf_counter() - start, json.loads(reply)["meta_info"]


def wait_for_metric(url: str, name: str, value: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while f"{name} {value}" not in call(f"{url}/metrics").splitlines():
        if time.monotonic() > deadline:
            sys.exit(f"{name} did not reach {value}")
        time.sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", default=str(ROOT / "target/release/baton"))
    parser.add_argument("--model-path", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--store", help="as for --hicache-storage")
    parser.add_argument("--pages", type=int, default=128, help=f"of {PAGE_TOKENS} tokens, in the prefix")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    tokens = args.pages * PAGE_TOKENS
    times = []
    with (
        tempfile.TemporaryDirectory() as folder,
        worker(args, args.store or folder) as writer,
        worker(args, args.store or folder) as reader,
    ):
        for count in range(1, args.rounds + 1):
            prompt = random.choices(TOKEN_IDS, k=tokens + 1)
            cold, computed = first_token(writer, prompt)
            wait_for_metric(writer, "baton_storage_pages_written_total", count * args.pages)
            warm, restored = first_token(reader, prompt)
            if computed["cached_tokens"] != 0 or restored["cached_tokens_details"]["storage"] != tokens:
                sys.exit(f"the prefix did not come from where it should: {computed} {restored}")
            if computed["output_token_logprobs"] != restored["output_token_logprobs"]:
                sys.exit(f"the answers differ: {computed} {restored}")
            wait_for_metric(reader, "baton_kv_held_pages", 0)
            call(f"{reader}/flush_cache")
            print(f"round {count}: cold {cold * 1e3:.0f} ms, from L3 {warm * 1e3:.1f} ms, {cold / warm:.1f}x")
            times.append((cold, warm))
    cold, warm = (statistics.median(column) for column in zip(*times, strict=True))
    print(f"median: cold {cold * 1e3:.0f} ms, from L3 {warm * 1e3:.1f} ms, {cold / warm:.1f}x")


if __name__ == "__main__":
    main()
