#!/usr/bin/env python3
"""Measure a cluster's time to start, its peak memory beyond weights and pools, and its use of a core when idle.

The pools are filled first, with prompts of 1,024 tokens.

example:
  cargo build --release
  bench/footprint.py --model-path FOLDER
"""

import json
import random
import statistics
import time
from pathlib import Path

from servers import TOKEN_IDS, call, make_parser, processes, server, status_field

POOL_TOKENS = 2048
IDLE_SECONDS = 20
STARTS = 5


def busy_nanoseconds(folders: list[Path]) -> int:
    threads = [thread for folder in folders for thread in (folder / "task").iterdir()]
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


def expected_bytes(model: Path) -> int:
    """The bytes of bf16 weights, which are kept in 12 bits, and a pool of 16-bit KV."""
    config = json.loads((model / "config.json").read_text())
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    pool: int = POOL_TOKENS * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 4
    return pool + sum(file.stat().st_size for file in model.glob("*.safetensors")) * 3 // 4


def main() -> None:
    parser = make_parser(__doc__, "")
    args = parser.parse_args()
    if not (Path(args.model_path) / "config.json").exists():
        parser.error("--model-path must be a folder with a bf16 checkpoint")
    starts = []
    for _ in range(STARTS):
        began = time.monotonic()
        with server(args, "up"):
            starts.append(time.monotonic() - began)
    print(f"healthy after {statistics.median(starts):.2f} s ({min(starts):.2f} to {max(starts):.2f})")
    with server(args, "up", f"--max-total-tokens={POOL_TOKENS}") as url:
        for _ in range(3):
            prompt = random.choices(TOKEN_IDS, k=1024)
            call(f"{url}/generate", {"input_ids": prompt, "sampling_params": {"max_new_tokens": 16}}, timeout=600)
        folders = processes(url)
        for name, folder in folders.items():
            beyond = status_field(folder, "VmHWM") * 1024 - (name != "router") * expected_bytes(Path(args.model_path))
            print(f"{name}: {beyond / 1e6:.0f} MB at its peak, beyond any weights and pool")
        # Threads that were kept for long jobs end meanwhile.
        time.sleep(12)
        before = busy_nanoseconds(list(folders.values()))
        time.sleep(IDLE_SECONDS)
        print(f"idle: {(busy_nanoseconds(list(folders.values())) - before) / 1e9 / IDLE_SECONDS:.2%} of a core")


if __name__ == "__main__":
    main()
