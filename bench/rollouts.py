#!/usr/bin/env python3
"""Measure weight updates and LoRA adapters on plain `baton up`. The model must be a Llama in one safetensors file.

examples:
  cargo build --release
  bench/rollouts.py --llama-server target/peer/build/bin/llama-server --gguf-folder target/peer
  bench/rollouts.py --model-path HuggingFaceTB/SmolLM2-1.7B-Instruct --parts update
"""

import argparse
import contextlib
import itertools
import json
import random
import shutil
import statistics
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from servers import (
    HTTP,
    LLAMA_GREEDY,
    TOKEN_IDS,
    call,
    figure,
    gguf_path,
    llama_server,
    make_parser,
    markdown,
    positive,
    processes,
    server,
)

ADAPTERS, RANK, STREAMS, ANSWER_TOKENS = 8, 16, 16, 96
# Each projection's names in PEFT and in GGUF, and the config's keys for its outputs and inputs.
PROJECTIONS = [
    ("self_attn.q_proj", "attn_q", "hidden_size", "hidden_size"),
    ("self_attn.k_proj", "attn_k", "kv_size", "hidden_size"),
    ("self_attn.v_proj", "attn_v", "kv_size", "hidden_size"),
    ("self_attn.o_proj", "attn_output", "hidden_size", "hidden_size"),
    ("mlp.gate_proj", "ffn_gate", "intermediate_size", "hidden_size"),
    ("mlp.up_proj", "ffn_up", "intermediate_size", "hidden_size"),
    ("mlp.down_proj", "ffn_down", "hidden_size", "intermediate_size"),
]


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Checkpoints:
    """Copies of a model, each with a weight of its own changed, so that none has been packed before."""

    def __init__(self, model: Path, folder: Path) -> None:
        self.folders = [shutil.copytree(model, folder / name) for name in ("even", "odd")]
        self.numbers = itertools.count(1)

    def next(self) -> Path:
        number = next(self.numbers)
        with (self.folders[number % 2] / "model.safetensors").open("r+b") as weights:
            weights.seek(-2 * number, 2)
            low = weights.read(1)[0]
            weights.seek(-1, 1)
            weights.write(bytes([low ^ 1]))
        return self.folders[number % 2]


def update(url: str, checkpoint: Path) -> float:
    return seconds_of(lambda: call(f"{url}/update_weights_from_disk", {"model_path": str(checkpoint)}))


@contextlib.contextmanager
def token_times(url: str, tokens: int) -> Iterator[list[float]]:
    """Keeps one stream of short answers going, and notes when each event comes. Their gaps include first tokens' waits."""
    times: list[float] = []
    stop = threading.Event()

    def stream() -> None:
        while not stop.is_set():
            body = {
                "prompt": random.choices(TOKEN_IDS, k=2),
                "max_tokens": tokens,
                "ignore_eos": True,
                "logprobs": 0,
            }
            with HTTP.open(f"{url}/v1/completions", json.dumps(body | {"stream": True}).encode()) as events:
                times.extend(time.perf_counter() for line in events if line.startswith(b"data: {"))

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(stream)
        try:
            yield times
        finally:
            stop.set()
        running.result()


def longest_gap(times: list[float]) -> float:
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def updates(args: argparse.Namespace, checkpoints: Checkpoints, cache: Path) -> str:
    starts, firsts, idle, busy, gaps, usual_gaps = [], [], [], [], [], []
    for _ in range(args.rounds):
        shutil.rmtree(cache, ignore_errors=True)
        model, began = (
            argparse.Namespace(baton=args.baton, model_path=checkpoints.next()),
            time.perf_counter(),
        )
        with server(
            model,
            "up",
            f"--weight-cache-dir={cache}",
            "--max-total-tokens=2048",
        ) as url:
            starts.append(time.perf_counter() - began)
            # The first two need new memory, which a virtual machine is slow to give. A start reuses the last round's.
            firsts.append(update(url, checkpoints.next()))
            update(url, checkpoints.next())
            idle.append(update(url, checkpoints.next()))
            with token_times(url, 24) as times:
                time.sleep(max(1, idle[-1]))
            usual_gaps.append(longest_gap(times))
            checkpoint = checkpoints.next()
            with token_times(url, 24) as times:
                time.sleep(0.2)
                busy.append(update(url, checkpoint))
                time.sleep(0.5)
            gaps.append(longest_gap(times))
    header = [
        "A cold start, s",
        "The first update, s",
        "The third, s",
        "Beside a stream, s",
        "Longest gap, ms",
        "With no update, ms",
    ]
    medians = [figure(statistics.median(it)) for it in (starts, firsts, idle, busy)]
    return markdown(header, [medians + [figure(1e3 * max(it)) for it in (gaps, usual_gaps)]])


def memory(args: argparse.Namespace, checkpoints: Checkpoints, cache: Path) -> str:
    def share(process: Path) -> int:
        lines = (process / "smaps_rollup").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) << 10

    rows = []
    shutil.rmtree(cache, ignore_errors=True)
    with server(args, "up", f"--weight-cache-dir={cache}", "--max-total-tokens=512") as url:
        for count in range(1, 101):
            update(url, checkpoints.next())
            call(
                f"{url}/generate",
                {
                    "input_ids": random.choices(TOKEN_IDS, k=200),
                    "sampling_params": {"max_new_tokens": 2},
                },
            )
            if count in (10, 50, 100):
                sizes = [
                    sum(map(share, processes(url).values())),
                    sum(it.stat().st_size for it in cache.iterdir()),
                ]
                rows.append([str(count), *(figure(size / 1e6) for size in sizes)])
    return markdown(["Updates", "All processes, MB", "The weight cache, MB"], rows)


def adapter_tensors(model: Path, seed: int) -> Iterator[tuple[int, tuple[str, ...], str, list[int], bytes]]:
    """Each tensor's layer, projection, letter, shape and values. Those are in f16, of either sign, from 2^-8 to 2^-7."""
    config, chooser = (
        json.loads((model / "config.json").read_text()),
        random.Random(seed),
    )
    config["kv_size"] = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    for layer, projection in itertools.product(range(config["num_hidden_layers"]), PROJECTIONS):
        for letter, shape in (
            ("A", [RANK, config[projection[3]]]),
            ("B", [config[projection[2]], RANK]),
        ):
            values = bytearray(chooser.randbytes(2 * shape[0] * shape[1]))
            values[1::2] = values[1::2].translate(bytes(byte & 0x83 | 0x1C for byte in range(256)))
            yield layer, projection, letter, shape, bytes(values)


def write_peft(model: Path, seed: int, folder: Path) -> Path:
    header: dict[str, Any] = {}
    data = bytearray()
    for layer, (module, *_), letter, shape, values in adapter_tensors(model, seed):
        place = {
            "dtype": "F16",
            "shape": shape,
            "data_offsets": [len(data), len(data) + len(values)],
        }
        header[f"base_model.model.model.layers.{layer}.{module}.lora_{letter}.weight"] = place
        data += values
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    (folder / "adapter_model.safetensors").write_bytes(framed(json.dumps(header)) + data)
    return folder


def framed(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def write_gguf(model: Path, seed: int, path: Path) -> Path:
    """The same adapter for llama-server. Only its speed is used, so the rows of Q and K are not permuted."""
    texts = {
        "general.architecture": "llama",
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    keys = b"".join(framed(key) + struct.pack("<I", 8) + framed(text) for key, text in texts.items())
    listing, data = [], bytearray()
    for layer, (_, name, *_), letter, (rows, columns), values in adapter_tensors(model, seed):
        place = struct.pack("<IQQIQ", 2, columns, rows, 1, len(data))
        listing.append(framed(f"blk.{layer}.{name}.weight.lora_{letter.lower()}") + place)
        data += values
    header = b"GGUF" + struct.pack("<IQQ", 3, len(listing), len(texts)) + keys + b"".join(listing)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


def rate(url: str, streams: int, fields: Callable[[int], dict[str, Any]]) -> float:
    def answer(stream: int) -> None:
        body = {
            "prompt": random.choices(TOKEN_IDS, k=8),
            "max_tokens": ANSWER_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
        }
        reply = json.loads(call(f"{url}/v1/completions", body | fields(stream % ADAPTERS)))
        assert reply["usage"]["completion_tokens"] == ANSWER_TOKENS

    with ThreadPoolExecutor(streams) as pool:
        return streams * ANSWER_TOKENS / seconds_of(lambda: list(pool.map(answer, range(streams))))


def adapters(args: argparse.Namespace, model: Path, folder: Path) -> str:
    paths = [f"{at}={write_peft(model, at, folder / f'peft-{at}')}" for at in range(ADAPTERS)]
    ggufs = [f"{write_gguf(model, at, folder / f'{at}.gguf')}" for at in range(ADAPTERS)]
    rows = []
    for weights in "bf16", "Q4_0":
        gguf = gguf_path(args.gguf_folder, Path(args.model_path).name, weights)
        if weights != "bf16" and not gguf.exists():
            print(f"skipped {weights}: there is no {gguf}")
            continue
        base = argparse.Namespace(baton=args.baton, model_path=model if weights == "bf16" else gguf)
        peer_flags = [
            "-m",
            str(gguf),
            "-np",
            str(STREAMS),
            "-c",
            "4096",
            "-fa",
            "on",
            "--lora-init-without-apply",
        ]
        with contextlib.ExitStack() as stack:
            url = stack.enter_context(server(base, "up", "--lora-paths", *paths))
            peer = args.llama_server and stack.enter_context(
                llama_server(args.llama_server, *peer_flags, "--lora", ",".join(ggufs))
            )
            for streams in 1, STREAMS:
                pairs = [
                    (
                        rate(url, streams, lambda _: {}),
                        rate(url, streams, lambda at: {"lora_path": str(at)}),
                    )
                    for _ in range(2 * args.rounds + 1)
                ]
                plain, adapted = map(statistics.median, zip(*pairs, strict=True))
                kept = statistics.median(ours / base_rate for base_rate, ours in pairs)
                rows.append(
                    [
                        weights,
                        str(streams),
                        figure(plain),
                        figure(adapted),
                        f"{kept:.0%}",
                        "",
                        "",
                    ]
                )
                if peer:
                    theirs = max(
                        rate(
                            peer,
                            streams,
                            lambda at: LLAMA_GREEDY | {"lora": [{"id": at, "scale": 1}]},
                        )
                        for _ in range(2)
                    )
                    rows[-1][-2:] = figure(theirs), f"{adapted / theirs:.1f}x"
    return markdown(
        [
            "Weights",
            "Streams",
            "Base, tokens/s",
            "With adapters",
            "Kept",
            "llama-server",
            "Ratio",
        ],
        rows,
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=["update", "memory", "lora"],
        default=["update", "memory", "lora"],
    )
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--llama-server", metavar="PROGRAM", help="without it, only Baton is measured")
    parser.add_argument(
        "--gguf-folder",
        type=Path,
        default=Path("target/peer"),
        help="has MODEL-TYPE.gguf",
    )
    args = parser.parse_args()
    with server(args, "up", "--prefill=0", "--weight-cache-size=0") as url:
        model = Path(json.loads(call(f"{url}/status"))["workers"][0]["model_path"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkpoints = Checkpoints(model, folder)
        parts = {
            "update": lambda: updates(args, checkpoints, folder / "cache"),
            "memory": lambda: memory(args, checkpoints, folder / "cache"),
            "lora": lambda: adapters(args, model, folder),
        }
        for part in args.parts:
            print(parts[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
