"""Writes the stored results into performance.md, between its markers, and the plots beside it."""

import statistics
import textwrap
from pathlib import Path

from servers import figure, markdown

from . import measures
from .plots import svg
from .rows import ROWS
from .setup import (
    CLUSTER,
    MODELS,
    PAGE_MODELS,
    PEER,
    TITLES,
    UNIFIED,
    UNTUNED,
    BenchError,
    Json,
)

START, END = "<!-- versus_llama.py writes from here -->\n", "<!-- to here -->\n"


def surroundings(docs: Path) -> tuple[str, str]:
    page = docs / "performance.md"
    before, _, rest = page.read_text().partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise BenchError(
            f"{page} must have the lines {START.strip()} and {END.strip()}"
        )
    return before, after


def is_complete(results: Json) -> bool:
    return all(name in results.get(size, {}) for size in PAGE_MODELS for name in ROWS)


def write(docs: Path, results: Json) -> None:
    """Replaces every table and plot, so `results` must be complete."""
    before, after = surroundings(docs)
    results = {size: results[size] for size in PAGE_MODELS}
    for size in results:
        (docs / plot_name(size)).write_text(svg(MODELS[size].name, rows_of(results, size)))
    (docs / "performance.md").write_text(before + START + render(results) + END + after)


def render(results: Json) -> str:
    blocks = method(results)
    for size, model in MODELS.items():
        if rows := rows_of(results, size):
            blocks += [
                f"### {model.name}",
                table(rows),
                *notes(size, rows),
                f"![The table as bars]({plot_name(size)})",
            ]
    return "\n\n".join(blocks) + "\n"


def rows_of(results: Json, size: str) -> Json:
    return {name: results[size][name] for name in ROWS if name in results.get(size, {})}


def plot_name(size: str) -> str:
    return f"performance-{size}.svg"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_on_hyphens=False)


def method(results: Json) -> list[str]:
    machines = " and ".join(
        sorted({row["machine"] for rows in results.values() for row in rows.values()})
    )
    turns = (
        f"Baton and a native build of `llama-server` take turns, through HTTP, on the same weights and {machines}. "
        "Figures are medians, and neither side speculates. *Baton* is plain `baton up`: a prefill and a decode worker, "
        "which share the cores. Beside it are the same with `--handoff always`, and the unified server at its best chunk. "
        "The ratio compares llama-server with the figure in bold; above 1, Baton is better. llama-server's settings are "
        "the best of those that the [script](benchmarking.md#against-llamacpp) tries."
    )
    gap = (
        "The gap is the time between two tokens of a stream. In that row, llama-server's prompt chunk is fixed at "
        "`-b 128`. A smaller chunk would shorten its gap, as it does the unified server's, and delay the long prompts."
    )
    goodput = (
        f"Goodput is the highest rate, searched for in steps of {2**0.5**measures.REFINEMENTS - 1:.0%}, at which 90% of "
        f"turns meet the limits under each table. The {measures.CONVERSATIONS} conversations grow to about four times "
        f"an L1 of {measures.L1_TOKENS:,} tokens. Each Baton worker has that L1, an L2 of {measures.L2_RATIO} times its "
        "size, and L3 in a folder. llama-server has a KV cache of as many tokens, and a prompt cache in memory that "
        f"holds every conversation (`{ROWS['goodput'].flags[PEER]}`). Both reuse a prefix to the token, Baton with "
        "`--enable-partial-page-reuse`."
    )
    return [paragraph(text) for text in (turns, gap, goodput)]


def advantage(name: str, ours: float, theirs: float) -> float | None:
    better, worse = (theirs, ours) if ROWS[name].is_lower_better else (ours, theirs)
    return better / worse if worse else None


def table(rows: Json) -> str:
    header = ["Measure", *TITLES.values(), "Ratio", "Rounds", "Unified chunk", "llama-server's settings"]
    lines = []
    for name, result in rows.items():
        row, servers = ROWS[name], result["servers"]
        cells = {
            server: figure(servers[server]["median"]) if server in servers else ""
            for server in TITLES
        }
        cells[CLUSTER] = f"**{cells[CLUSTER]}**"
        ratio = advantage(name, servers[CLUSTER]["median"], servers[PEER]["median"])
        chunk = servers[UNIFIED]["settings"].get("chunk", "default").split()[-1]
        flags = dict(servers[PEER]["settings"])
        weights = flags.pop("weights")
        facts = [
            "" if ratio is None else f"{ratio:.{2 if ratio < 5 else 1}f}x",
            str(len(servers[PEER]["rounds"])),
            chunk,
        ]
        lines.append(
            [
                f"{row.title}, {row.unit}",
                *cells.values(),
                *facts,
                f"{weights}, `{' '.join(flags.values())}`",
            ]
        )
    return markdown(header, lines)


def notes(size: str, rows: Json) -> list[str]:
    texts = []
    if "gap" in rows:
        texts.append(gap_note(rows["gap"]["servers"]))
    if "goodput" in rows:
        texts.append(goodput_note(size, rows["goodput"]["servers"]))
    if others := sorted({result["tuned_on"] for result in rows.values()} - {size}):
        texts.append(f"Settings were tuned on the {' and '.join(others)} model.")
    return [paragraph(" ".join(text for text in texts if text))]


def each(figures: dict[str, str]) -> str:
    return ", ".join(f"{figure} ({name})" for name, figure in figures.items())


def gap_note(servers: Json) -> str:
    waits = {
        name: statistics.median(
            it["first_token_seconds"] for it in servers[name]["rounds"]
        )
        for name in servers
        if name in TITLES
    }
    seconds = {name: f"{wait:.1f} s" for name, wait in waits.items()}
    untuned, cluster = servers[UNTUNED]["median"], servers[CLUSTER]["median"]
    return (
        f"At its default chunk, the unified server's gap is {figure(untuned)} ms, which is {untuned / cluster:.1f} times "
        f"the cluster's. The long prompts' first token took {each(seconds)}."
    )


def goodput_note(size: str, servers: Json) -> str:
    runs = {
        name: [run for it in result["rounds"] for run in it["runs"]]
        for name, result in servers.items()
    }
    hits = {
        name: f"{statistics.median(run['hit_rate'] or 0 for run in runs[name]):.0%}"
        for name in runs
    }
    failed = {
        name: str(count)
        for name in runs
        if (count := sum(run["failed"] for run in runs[name]))
    }
    ttft, tpot = (
        limit * MODELS[size].slowness
        for limit in (measures.MAX_TTFT_SECONDS, measures.MAX_TPOT_SECONDS)
    )
    return (
        f"For goodput, a turn needs its first token within {ttft:g} s, and then {1e3 * tpot:.0f} ms a token. "
        f"Hit rates were {each(hits)}. "
        + (f"Failed requests: {each(failed)}." if failed else "No request failed.")
    )
