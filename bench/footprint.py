#!/usr/bin/env python3
"""Measure a cluster's time to start, its peak memory beyond weights and pools, and its use of a core when idle.

The first cluster has an empty weight cache, so it packs the weights. Its pools are filled with prompts of 1,024 tokens.
Each worker's resident memory is given too: at its peak while it loaded, once it had loaded, and at its peak with a full
pool. So is its proportional share (PSS) of the packed weights. Later starts map those.

example:
  cargo build --release
  bench/footprint.py --model-path FOLDER
  bench/footprint.py --model-path FILE.gguf --prefill 0
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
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
TARGET = Path(__file__).resolve().parents[1] / "target"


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


def weights_pss_megabytes(process: Path) -> float:
    sizes = re.findall(r"\.weights\n.*?\nPss: +(\d+)", (process / "smaps").read_text(), re.DOTALL)
    return sum(map(int, sizes)) * 1024 / 1e6


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def measure_first_cluster(args: argparse.Namespace, cache: str) -> None:
    model, began = Path(args.model_path), time.monotonic()
    with server(args, "up", cache, f"--prefill={args.prefill}", f"--max-total-tokens={POOL_TOKENS}") as url:
        print(f"with the weights to pack, healthy after {time.monotonic() - began:.2f} s")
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
                f"which is {peak - (name != 'router') * (weights + pool):.0f} MB beyond any weights and pool; "
                f"its share of the packed weights is {weights_pss_megabytes(folder):.0f} MB"
            )
        if not args.idle_seconds:
            return
        # Threads that were kept for long jobs end meanwhile.
        time.sleep(12)
        before = busy_nanoseconds(list(folders.values()))
        time.sleep(args.idle_seconds)
        print(f"idle: {(busy_nanoseconds(list(folders.values())) - before) / 1e9 / args.idle_seconds:.2%} of a core")


def measure_restarts(args: argparse.Namespace, cache: str) -> None:
    clusters, workers, digests = list[float](), list[float](), list[float]()
    for _ in range(args.starts):
        began = time.monotonic()
        with server(args, "up", cache, f"--prefill={args.prefill}"):
            clusters.append(time.monotonic() - began)
        with tempfile.NamedTemporaryFile() as log:
            began = time.monotonic()
            with server(args, "decode", cache, "--log-level=info", log=log):
                workers.append(time.monotonic() - began)
            digests += map(float, re.findall(r"digested the checkpoint in (\S+) s", Path(log.name).read_text()))
    print(f"with the weights packed, healthy after {spread(clusters)}")
    print(f"one worker is healthy after {spread(workers)}, of which the digest takes {spread(digests)}")


def main() -> None:
    parser = make_parser(__doc__, "")
    parser.add_argument("--prefill", type=int, default=1, help="prefill workers")
    parser.add_argument("--starts", type=positive, default=5)
    parser.add_argument("--idle-seconds", type=int, default=20, help="0 leaves that measure out")
    args = parser.parse_args()
    model = Path(args.model_path)
    if not model.is_file() and not (model / "config.json").exists():
        parser.error("--model-path must be a GGUF file, or a folder with a bf16 checkpoint")
    TARGET.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=TARGET) as folder:
        measure_first_cluster(args, f"--weight-cache-dir={folder}")
        measure_restarts(args, f"--weight-cache-dir={folder}")


if __name__ == "__main__":
    main()
