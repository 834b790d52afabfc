#!/usr/bin/env python3
"""Measure a cluster's time to start, its peak memory beyond weights and pools, and its use of a core when idle.

The pools are filled first, with prompts of 1,024 tokens. Each worker's resident memory is given too: at its peak while it
loaded, once it had loaded, and at its peak with a full pool.

example:
  cargo build --release
  bench/footprint.py --model-path FOLDER
  bench/footprint.py --model-path FILE.gguf --prefill 0
"""

import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from servers import (
    TOKEN_IDS,
    call,
    make_parser,
    positive,
    processes,
    server,
    status_field,
)

POOL_TOKENS = 2048


def busy_nanoseconds(folders: list[Path]) -> int:
    threads = [thread for folder in folders for thread in (folder / "task").iterdir()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


def weight_bytes(model: Path) -> int:
    """A GGUF file's size, or that of a checkpoint's bf16 weights, which are kept in 12 bits."""
    if model.is_file():
        return model.stat().st_size
    return sum(file.stat().st_size for file in model.glob("*.safetensors")) * 3 // 4


def pool_bytes(baton: str, model: Path) -> float:
    facts = subprocess.run([baton, "doctor", f"--model-path={model}"], capture_output=True, text=True, check=False)
    if not (found := re.search(r"([\d.]+) (B|KiB|MiB) for each token", facts.stdout)):
        sys.exit(f"`baton doctor` does not give the size of a token's KV:\n{facts.stdout}{facts.stderr}")
    return POOL_TOKENS * float(found[1]) * {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}[found[2]]


def megabytes(process: Path, field: str) -> float:
    return status_field(process, field) * 1024 / 1e6


def main() -> None:
    parser = make_parser(__doc__, "")
    parser.add_argument("--prefill", type=int, default=1, help="prefill workers")
    parser.add_argument("--starts", type=positive, default=5)
    parser.add_argument("--idle-seconds", type=int, default=20, help="0 leaves that measure out")
    args = parser.parse_args()
    model = Path(args.model_path)
    if not model.is_file() and not (model / "config.json").exists():
        parser.error("--model-path must be a GGUF file, or a folder with a bf16 checkpoint")
    starts = []
    for _ in range(args.starts):
        began = time.monotonic()
        with server(args, "up", f"--prefill={args.prefill}"):
            starts.append(time.monotonic() - began)
    print(f"healthy after {statistics.median(starts):.2f} s ({min(starts):.2f} to {max(starts):.2f})")
    with server(args, "up", f"--prefill={args.prefill}", f"--max-total-tokens={POOL_TOKENS}") as url:
        folders, weights, pool = processes(url), weight_bytes(model) / 1e6, pool_bytes(args.baton, model) / 1e6
        loaded = {name: (megabytes(folder, "VmHWM"), megabytes(folder, "VmRSS")) for name, folder in folders.items()}
        for _ in range(3):
            prompt = random.choices(TOKEN_IDS, k=1024)
            call(f"{url}/generate", {"input_ids": prompt, "sampling_params": {"max_new_tokens": 16}}, timeout=600)
        print(f"each worker has {weights:.0f} MB of weights and a pool of {pool:.0f} MB")
        for name, folder in folders.items():
            peak, (loading, after) = megabytes(folder, "VmHWM"), loaded[name]
            print(
                f"{name}: {loading:.0f} MB while loading, {after:.0f} MB after, and {peak:.0f} MB at its peak, "
                f"which is {peak - (name != 'router') * (weights + pool):.0f} MB beyond any weights and pool"
            )
        if not args.idle_seconds:
            return
        # Threads that were kept for long jobs end meanwhile.
        time.sleep(12)
        before = busy_nanoseconds(list(folders.values()))
        time.sleep(args.idle_seconds)
        print(f"idle: {(busy_nanoseconds(list(folders.values())) - before) / 1e9 / args.idle_seconds:.2%} of a core")


if __name__ == "__main__":
    main()
