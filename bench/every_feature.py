#!/usr/bin/env python3
"""Time every feature through HTTP, beside llama-server on the same file wherever it has the feature.

The rows are in features/table.py. The worst ratio is printed first. A row whose model is not at hand is named as skipped.
docs/benchmarking.md has the method, and the commands that build the peer and make the files.

examples:
  bench/every_feature.py --llama-server target/peer/build/bin/llama-server
  bench/every_feature.py --rows 'grammar/*' logprobs/top-20
  bench/every_feature.py --list
"""

import argparse
import itertools
import shlex
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from features.loads import COMPLETIONS, Client, Load
from features.table import CHOSEN, ROWS, SIXTEEN_BIT, Row, Server
from servers import (
    ROOT,
    TOKEN_IDS,
    DidNotStart,
    figure,
    gguf_path,
    llama_server,
    markdown,
    positive,
    server,
    stop_servers_on_sigterm,
)
from versus.limits import Limits
from versus.setup import MODELS, BenchError, machine

# Ordinary tokens of the tiny checkpoints.
TINY_TOKEN_IDS = range(20, 300)
# Once a server has spent this long on a row, it gets no further round.
ROW_SECONDS = 1.0
# A bf16 matrix is kept in 12 bits a weight.
PACKED_SHARE_OF_16_BITS = 0.75
HEADER = ["Row", "Baton, ms", "Tokens/s", "llama-server, ms", "Ratio", "Cost", "Of the limit", "Memory, GB/s"]


@dataclass
class Result:
    row: Row
    # The seconds of each round.
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    # For each round, the row's time over that of its plain load.
    costs: list[float] = field(default_factory=list)
    # The machine's limits just after each of the first rounds, and that round's rate as a share of its roofline.
    limits: list[Limits] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.theirs) / statistics.median(self.ours) if self.theirs else None

    @property
    def cost(self) -> float | None:
        return statistics.median(self.costs) - 1 if self.costs else None

    def rank(self) -> tuple[bool, float, float]:
        """Worst first. Start-up has no bar, so it goes last."""
        return self.row.load is None, self.ratio or float("inf"), -(self.cost or 0)

    def cells(self) -> list[str]:
        seconds, tokens = statistics.median(self.ours), self.row.load and self.row.load.tokens
        return [
            self.row.name,
            figure(1e3 * seconds),
            figure(tokens / seconds) if tokens else "",
            figure(1e3 * statistics.median(self.theirs)) if self.theirs else "",
            f"{self.ratio:.2f}x" if self.ratio else "",
            "" if self.cost is None else f"{self.cost:+.0%}",
            f"{statistics.median(self.shares):.0%}" if self.shares else "",
            f"{statistics.median(it.memory_bytes for it in self.limits) / 1e9:.0f}" if self.limits else "",
        ]


@dataclass
class Running:
    """A server that has started."""

    url: str
    is_peer: bool
    token_ids: range
    start_seconds: float
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def warm_client(self, load: Load) -> Client:
        client = Client(load, self.url, self.is_peer, self.token_ids, self.numbers)
        client.warm_up()
        return client


def gguf_of(args: argparse.Namespace, spec: Server, is_peer: bool) -> Path | None:
    weights = args.weights if spec.weights == CHOSEN else spec.weights
    if weights == SIXTEEN_BIT and not is_peer:
        return None
    return gguf_path(args.gguf_folder, MODELS[spec.model].name, "bf16" if weights == SIXTEEN_BIT else weights)


def start(args: argparse.Namespace, stack: ExitStack, spec: Server, is_peer: bool) -> Running:
    """Raises FileNotFoundError if the model's file is not at hand."""
    path = gguf_of(args, spec, is_peer) if spec.model in MODELS else args.fixtures / spec.model
    if path and not path.exists():
        raise FileNotFoundError(f"there is no {path}")
    if is_peer:
        process = llama_server(args.llama_server, "-m", str(path), *shlex.split(spec.peer_flags or ""))
    else:
        flags = spec.flags.replace("{folder}", shlex.quote(stack.enter_context(tempfile.TemporaryDirectory())))
        model = argparse.Namespace(baton=args.baton, model_path=path or MODELS[spec.model].hub_name)
        process = server(model, "up", "--device=cpu", f"--prefill={spec.prefill_workers}", *shlex.split(flags))
    began = time.perf_counter()
    url = stack.enter_context(process)
    running = Running(url, is_peer, TOKEN_IDS if spec.model in MODELS else TINY_TOKEN_IDS, time.perf_counter() - began)
    running.warm_client(Load(COMPLETIONS, prompt=20, cycle=1))
    return running


def roofline_of(args: argparse.Namespace, row: Row) -> Callable[[Limits], float] | None:
    """The fewest seconds that limits allow a row, if it is one prefill or one decode of weights whose size is known."""
    load, model = row.load, MODELS.get(row.server.model)
    if not (args.limits and model and load and (tokens := load.tokens)) or "n" in load.fields:
        return None
    # llama-server's file has the size of the checkpoint's own weights, but a mixture reads only some of its experts.
    gguf = gguf_of(args, row.server, is_peer=True)
    if not (gguf and gguf.exists()) or "--quantization" in row.server.flags or row.server.model == "granite":
        return None
    is_quantized = gguf_of(args, row.server, is_peer=False) is not None
    if load.answer > 1:
        size = int(gguf.stat().st_size * (1 if is_quantized else PACKED_SHARE_OF_16_BITS))
        return lambda it: tokens / it.decode(model, is_quantized, size, load.clients, load.prompt + load.answer / 2)
    return None if load.cycle else lambda it: tokens / it.prefill(model, is_quantized, load.prompt)


def measure(args: argparse.Namespace, row: Row, baton: Running, peer: Running | None) -> Result:
    if row.load is None:
        return Result(row, [baton.start_seconds], [peer.start_seconds] if peer else [])
    result, ours = Result(row), baton.warm_client(row.load)
    theirs = peer.warm_client(row.load) if peer and row.load.theirs is not None else None
    plain = baton.warm_client(row.plain) if row.plain else None
    roofline = roofline_of(args, row)
    for at in range(args.cost_rounds if plain else args.rounds):
        if plain:
            # Which goes first alternates, so that a drift in the machine's speed cancels.
            seconds = {id(client): client.seconds() for client in ((plain, ours) if at % 2 else (ours, plain))}
            result.ours.append(seconds[id(ours)])
            result.costs.append(seconds[id(ours)] / seconds[id(plain)])
        elif sum(result.ours) < ROW_SECONDS:
            result.ours.append(ours.seconds())
        # On a shared host, the memory's limit can halve from one minute to the next.
        if roofline and len(result.limits) < min(len(result.ours), args.rounds):
            result.limits.append(Limits.measure(args.baton))
            result.shares.append(roofline(result.limits[-1]) / result.ours[-1])
        if theirs and at < args.rounds and sum(result.theirs) < ROW_SECONDS:
            result.theirs.append(theirs.seconds())
    return result


def run(args: argparse.Namespace, rows: list[Row]) -> tuple[list[Result], list[str], list[str]]:
    """The results, the names of the rows that were skipped, and of those that failed."""
    results: list[Result] = []
    skipped: list[str] = []
    failed: list[str] = []

    def note(names: list[str], group: list[Row], error: BaseException) -> None:
        names += [row.name for row in group]
        print(f"{'skipped' if names is skipped else 'error in'} {group[0].name}: {error}", file=sys.stderr)

    for spec in dict.fromkeys(row.server for row in rows):
        group = [row for row in rows if row.server == spec]
        with ExitStack() as stack:
            try:
                baton = start(args, stack, spec, is_peer=False)
                peer = start(args, stack, spec, is_peer=True) if args.llama_server and spec.peer_flags else None
            except (BenchError, DidNotStart, OSError) as error:
                note(skipped if isinstance(error, FileNotFoundError) else failed, group, error)
                continue
            for row in group:
                began = time.monotonic()
                try:
                    results.append(measure(args, row, baton, peer))
                except (BenchError, OSError) as error:
                    note(failed, [row], error)
                    continue
                print(f"{time.monotonic() - began:4.1f} s  {'  '.join(results[-1].cells())}", file=sys.stderr)
    return results, skipped, failed


def main() -> None:
    stop_servers_on_sigterm()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--baton", default=str(ROOT / "target/release/baton"), metavar="PROGRAM")
    add("--llama-server", metavar="PROGRAM", help="without it, only Baton is measured")
    add("--gguf-folder", type=Path, default=ROOT / "target/peer", metavar="FOLDER", help="has MODEL-TYPE.gguf")
    add(
        "--fixtures",
        type=Path,
        default=ROOT / "target/fixtures",
        metavar="FOLDER",
        help="as `cargo run -p baton-fixtures` fills it",
    )
    add("--weights", default="Q4_0", metavar="TYPE", help=f"for rows that name none: a GGUF type, or {SIXTEEN_BIT}")
    add("--rows", nargs="+", default=["*"], metavar="PATTERN")
    add("--list", action="store_true", help="only print the rows' names")
    add("--no-limits", dest="limits", action="store_false", help="do not measure the machine's limits")
    add("--rounds", type=positive, default=3)
    add("--cost-rounds", type=positive, default=7, help="for rows that give a feature's cost")
    args = parser.parse_args()
    if unknown := [it for it in args.rows if not any(fnmatchcase(row.name, it) for row in ROWS)]:
        parser.error(f"no row matches {', '.join(unknown)}; --list names them")
    rows = [row for row in ROWS if any(fnmatchcase(row.name, it) for it in args.rows)]
    if args.list:
        print("\n".join(row.name for row in rows))
        return
    results, skipped, failed = run(args, rows)
    print(markdown(HEADER, [it.cells() for it in sorted(results, key=Result.rank)]))
    print(f"\nMedians on {machine()}." + (f"\nSkipped: {', '.join(skipped)}." if skipped else ""))
    if failed:
        sys.exit(f"error: not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
