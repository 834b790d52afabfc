#!/usr/bin/env python3
"""Measure Baton and llama-server side by side, and write the figures and plots of docs/performance.md.

For each row the servers' settings are tuned first, once for a machine. Then the servers take turns, so that a noisy spell
hits them all. Each uses every core that this script may run on: choose the cores with taskset. A row's result replaces
the stored one, in target/versus-results.json, as soon as it is measured. The page is written once that file has every row.
Until then the tables are only printed.

docs/benchmarking.md has the commands that build the peer and convert the weights.

examples:
  bench/versus_llama.py --llama-server target/peer/build/bin/llama-server --gguf-folder target/peer
  bench/versus_llama.py --llama-server ... --gguf-folder ... --models 135M --rows decode-1 gap
  bench/versus_llama.py --rows      # measures nothing, and writes the page again
"""

import argparse
import json
import shutil
import statistics
import sys
import time
from pathlib import Path

from servers import ROOT, DidNotStart, positive, stop_servers_on_sigterm
from versus import page
from versus.contenders import running
from versus.rows import ROWS
from versus.setup import (
    MODELS,
    PAGE_MODELS,
    WEIGHT_TYPES,
    BenchError,
    Json,
    Setup,
    machine,
)
from versus.tuning import best_settings


def setup_for(args: argparse.Namespace, size: str) -> Setup:
    return Setup(
        args.baton, args.llama_server, args.gguf_folder, MODELS[size], args.shrink
    )


def compare(args: argparse.Namespace, size: str, name: str) -> Json:
    row, setup, tuned_on = ROWS[name], setup_for(args, size), args.tune_on or size
    servers: Json = {}
    for server, flags in row.flags.items():
        settings = best_settings(args.tuning, setup_for(args, tuned_on), name, server)
        servers[server] = {"flags": flags, "settings": settings, "rounds": []}
    turns = list(servers)
    for at in range(args.goodput_rounds if row.is_search else args.rounds):
        for server in turns[at % len(turns) :] + turns[: at % len(turns)]:
            # Fresh and alone, as in tuning, so that no round pays for an earlier one or for an idle neighbour.
            with running(
                setup, server, servers[server]["flags"], servers[server]["settings"]
            ) as contender:
                began, result = time.monotonic(), row.measure(contender, 1 + at)
                took = f"in {time.monotonic() - began:.1f} s"
            servers[server]["rounds"].append(result)
            print(
                f"{size}, {name}, {server}: {result['value']:.2f} {row.unit} {took}",
                file=sys.stderr,
            )
    for result in servers.values():
        result["median"] = statistics.median(it["value"] for it in result["rounds"])
    return {"machine": machine(), "tuned_on": tuned_on, "servers": servers}


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--llama-server", metavar="PROGRAM")
    add(
        "--gguf-folder",
        type=Path,
        metavar="FOLDER",
        help="has SmolLM2-135M-Instruct-f16.gguf, -bf16.gguf and so on",
    )
    add("--baton", default=str(ROOT / "target/release/baton"), metavar="PROGRAM")
    add("--models", nargs="+", choices=MODELS, default=PAGE_MODELS)
    add("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    add("--rounds", type=positive, default=3)
    add("--goodput-rounds", type=positive, default=1, help="each is a whole search")
    add(
        "--tune-on",
        choices=MODELS,
        help="use this model's best settings for all, which the page then says",
    )
    add(
        "--tuning",
        type=Path,
        default=ROOT / "target/versus-tuning.json",
        metavar="FILE",
        help="delete it to tune again",
    )
    add(
        "--docs",
        type=Path,
        default=ROOT / "docs",
        metavar="FOLDER",
        help="has performance.md, and gets the plots",
    )
    add(
        "--shrink",
        type=positive,
        default=1,
        metavar="N",
        help="divide the lengths by N, to try the script",
    )
    args = parser.parse_args()
    if args.shrink > 1 and args.docs.resolve() == ROOT / "docs":
        parser.error(
            "figures from --shrink are not for publication; give --docs a folder with a copy of performance.md"
        )
    if args.rows:
        if not args.llama_server or not args.gguf_folder:
            parser.error("--llama-server and --gguf-folder are needed to measure")
        sizes = {*args.models, args.tune_on} - {None}
        ggufs = [
            setup_for(args, size).gguf(weights)
            for size in sizes
            for weights in WEIGHT_TYPES
        ]
        missing = [it for it in (args.baton, args.llama_server) if not shutil.which(it)]
        if missing := missing + [str(it) for it in ggufs if not it.is_file()]:
            parser.error(
                f"cannot find {', '.join(missing)}; docs/benchmarking.md says how to make them"
            )
    return args


def run(args: argparse.Namespace) -> None:
    page.surroundings(args.docs)
    store = (
        ROOT
        / "target"
        / (
            "versus-results.json"
            if args.shrink == 1
            else f"versus-results-shrink{args.shrink}.json"
        )
    )
    store.parent.mkdir(exist_ok=True)
    results: Json = json.loads(store.read_text()) if store.exists() else {}
    failures = []
    for size in args.models:
        for name in args.rows:
            try:
                result = compare(args, size, name)
            except (BenchError, ChildProcessError, DidNotStart) as error:
                failures.append(f"{size} {name}")
                print(f"error: {size}, {name}: {error}", file=sys.stderr)
                continue
            results.setdefault(size, {})[name] = result
            store.write_text(json.dumps(results, indent=1) + "\n")
    if results:
        print(page.render(results))
        if page.is_complete(results):
            page.write(args.docs, results)
        else:
            print(
                f"{args.docs / 'performance.md'} is unchanged, because {store} lacks some rows",
                file=sys.stderr,
            )
    if failures or not results:
        raise BenchError(
            f"not measured: {', '.join(failures)}"
            if failures
            else f"{store} has no results yet"
        )


def main() -> None:
    stop_servers_on_sigterm()
    try:
        run(parse_args())
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
