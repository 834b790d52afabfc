#!/usr/bin/env python3
"""Measure `baton up` beside llama-server and OpenVINO GenAI on quantized weights: prefill, one stream and 16 streams.

Baton and llama-server serve the same GGUF file. Against OpenVINO, each quantizes the same checkpoint to the same width.
The peer's settings are tuned briefly, once for a machine, and Baton has its defaults. The two then take turns, and figures
are medians. docs/benchmarking.md has the commands that build the peers and make the files.

examples:
  bench/versus_engines.py --llama-server target/peer/build/bin/llama-server --gguf-folder target/peer \\
      --openvino-python target/openvino/bin/python --openvino-folder target/openvino
  bench/versus_engines.py --llama-server AVX2_BUILD --gguf-folder target/peer --cpu-kernels avx2 --pairs 16-bit
"""

import argparse
import itertools
import statistics
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from servers import (
    ROOT,
    DidNotStart,
    figure,
    markdown,
    positive,
    stop_servers_on_sigterm,
)
from versus.contenders import Contender, running
from versus.limits import Limits
from versus.rows import DECODE_CONTEXT, Row, headline_rows
from versus.setup import (
    CLUSTER,
    MODELS,
    OPENVINO,
    PEER,
    WEIGHT_TYPES,
    BenchError,
    Settings,
    Setup,
    machine,
)
from versus.tuning import best_settings


@dataclass(frozen=True)
class Pair:
    """What Baton and one peer serve."""

    model: str
    peer: str
    # The type of the peer's weights, or None for the better of the 16-bit types.
    weights: str | None
    # The type with which the peer is tuned, always on the smallest model.
    tuned_with: str | None


PAIRS = {
    "Q8_0": Pair("135M", PEER, "Q8_0", "Q4_0"),
    "Q4_0": Pair("135M", PEER, "Q4_0", "Q4_0"),
    "Q4_K_M": Pair("1.7B", PEER, "Q4_K_M", "Q4_0"),
    "int8": Pair("135M", OPENVINO, "int8", "int8"),
    "int4": Pair("135M", OPENVINO, "int4", "int8"),
    "16-bit": Pair("135M", PEER, None, None),
}
STREAMS = {"decode-1": 1, "decode-16": 16}
# As the peers' pools do, Baton's has room for the load and little more.
POOL = f"--max-total-tokens {16 * (DECODE_CONTEXT + 64)}"
HEADER = [
    "Model",
    "Weights",
    "Measure, tokens/s",
    "Baton",
    "Peer",
    "Ratio",
    "Range",
    "Of the limit",
    "The peer's settings",
]
# No prompt is sent twice, so none is cached.
SEEDS = itertools.count(1)


def take_turns(
    row: Row, setup: Setup, contenders: list[Contender], rounds: int
) -> tuple[list[list[float]], list[Limits]]:
    """Each contender's figures, and the limits just after each of the first one's. They swap places in each round.

    On a shared host, the memory's limit can halve from one minute to the next.
    """
    values: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    limits = []
    for contender in contenders:
        # OpenVINO prepares its kernels for each shape at the first use.
        if contender.name == OPENVINO:
            (row.tuning_measure or row.measure)(contender, next(SEEDS))
    for at in range(rounds):
        seed = next(SEEDS)
        for contender in reversed(contenders) if at % 2 else contenders:
            values[contender.name].append(row.measure(contender, seed)["value"])
            if contender is contenders[0]:
                limits.append(Limits.measure(setup.baton, setup.cpu_kernels))
                print(f"{values[contender.name][-1]:.1f} tokens/s. {limits[-1]}", file=sys.stderr)
    return list(values.values()), limits


def limit_of(limits: Limits, setup: Setup, pair: Pair, row_name: str) -> float | None:
    """For decoding it is known only if Baton serves a file, whose size is that of the weights."""
    if row_name not in STREAMS:
        return limits.prefill(setup.model, pair.weights is not None, 1024)
    if pair.peer != PEER or not pair.weights:
        return None
    (prompt, answer), size = setup.model.decode_tokens, setup.gguf(pair.weights).stat().st_size
    return limits.decode(setup.model, True, size, STREAMS[row_name], prompt + answer / 2)


def compare(args: argparse.Namespace, smallest: Setup, name: str) -> list[list[str]]:
    pair = PAIRS[name]
    setup, rows = (
        replace(smallest, model=MODELS[pair.model]),
        headline_rows([pair.tuned_with] if pair.tuned_with else WEIGHT_TYPES),
    )
    weights: Settings = {"weights": pair.weights} if pair.weights else {}
    tuned = {row: best_settings(args.tuning, smallest, row, pair.peer, rows) | weights for row in args.rows}
    flags, settings = (f"{POOL} --quantization {pair.weights}", {}) if pair.peer == OPENVINO else (POOL, weights)
    lines = []
    with running(setup, CLUSTER, flags, settings) as baton:
        for row_name in args.rows:
            row = rows[row_name]
            with running(setup, pair.peer, row.flags[pair.peer], tuned[row_name]) as peer:
                (ours, theirs), limits = take_turns(row, setup, [baton, peer], args.rounds)
            medians, ratios = [statistics.median(it) for it in (ours, theirs)], [a / b for a, b in zip(ours, theirs)]
            bounds = [limit_of(it, setup, pair, row_name) for it in limits]
            shares = [rate / bound for rate, bound in zip(ours, bounds) if bound]
            line = [pair.model, name, row.title, *map(figure, medians), f"{medians[0] / medians[1]:.2f}x"]
            line += [f"{min(ratios):.1f} to {max(ratios):.1f}", f"{statistics.median(shares):.0%}" if shares else ""]
            lines.append([*line, f"{pair.peer}: `{' '.join(tuned[row_name].values())}`"])
            print(", ".join(lines[-1]), file=sys.stderr)
    return lines


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, rows = parser.add_argument, list(headline_rows([]))
    add("--baton", default=str(ROOT / "target/release/baton"), metavar="PROGRAM")
    add("--llama-server", default=str(ROOT / "target/peer/build/bin/llama-server"), metavar="PROGRAM")
    add("--gguf-folder", type=Path, default=ROOT / "target/peer", metavar="FOLDER", help="has MODEL-TYPE.gguf")
    add("--openvino-python", default=str(ROOT / "target/openvino/bin/python"), metavar="PROGRAM")
    add(
        "--openvino-folder",
        type=Path,
        default=ROOT / "target/openvino",
        metavar="FOLDER",
        help="has MODEL-int8 and -int4",
    )
    add("--pairs", nargs="+", choices=PAIRS, default=[name for name, pair in PAIRS.items() if pair.weights])
    add("--rows", nargs="+", choices=rows, default=rows)
    add("--rounds", type=positive, default=3)
    add(
        "--cpu-kernels",
        metavar="KIND",
        help="Baton's, for a --llama-server that is built for that instruction set alone",
    )
    add(
        "--tuning",
        type=Path,
        default=ROOT / "target/versus-tuning.json",
        metavar="FILE",
        help="delete it to tune again",
    )
    args = parser.parse_args()
    if args.cpu_kernels and any(PAIRS[name].peer == OPENVINO for name in args.pairs):
        parser.error("OpenVINO would ignore --cpu-kernels; choose other --pairs")
    return args


def main() -> None:
    stop_servers_on_sigterm()
    args = parse_args()
    setup = Setup(args.baton, args.llama_server, args.gguf_folder, MODELS["135M"], cpu_kernels=args.cpu_kernels)
    setup = replace(setup, openvino_python=args.openvino_python, openvino_folder=args.openvino_folder)
    lines, failures = [], []
    for name in args.pairs:
        try:
            lines += compare(args, setup, name)
        except (BenchError, DidNotStart, OSError) as error:
            failures.append(name)
            print(f"error: {name}: {error}", file=sys.stderr)
    print(f"{markdown(HEADER, lines)}\n\nMedians of {args.rounds} rounds on {machine()}.")
    if failures:
        sys.exit(f"error: not measured: {', '.join(failures)}")


if __name__ == "__main__":
    main()
