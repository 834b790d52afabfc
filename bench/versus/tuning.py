"""Finds each server's best settings for a row, and remembers them."""

import itertools
import json
import sys
from pathlib import Path

from .contenders import running
from .rows import ROWS, Row
from .setup import OPENVINO, Json, Settings, Setup, features, machine


def best_settings(cache: Path, setup: Setup, row_name: str, server: str, rows: dict[str, Row] = ROWS) -> Settings:
    row = rows[row_name]
    start = best_settings(cache, setup, row.starts_from, server, rows) if row.starts_from else {}
    if server not in row.axes:
        return start
    key = f"{machine()}; {features()}; {setup.model.name}; lengths over {setup.shrink}; {row_name}; {server}"
    key += f"; {row.flags[server]}; {row.axes[server]}; {row.tries} tries"
    key += f"; {setup.cpu_kernels}" if setup.cpu_kernels else ""
    known: Json = json.loads(cache.read_text()) if cache.exists() else {}
    if key not in known:
        known[key] = tune(setup, row, server, start)
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps(known, indent=2) + "\n")
    return dict(known[key]["best"])


def tune(setup: Setup, row: Row, server: str, start: Settings) -> Json:
    """Varies one setting at a time, and keeps what is better. A setting's choices take turns, since speed drifts."""
    measure, better = row.tuning_measure or row.measure, min if row.is_lower_better else max
    best = {setting: choices[0] for setting, choices in row.axes[server].items()} | start
    tried: dict[str, dict[str, list[float]]] = {}
    for setting, choices in row.axes[server].items():
        if len(choices) == 1:
            continue
        scores = tried[setting] = {choice: [] for choice in choices}
        for attempt, choice in itertools.product(range(row.tries), choices):
            with running(setup, server, row.flags[server], best | {setting: choice}) as contender:
                if server == OPENVINO:
                    # It prepares its kernels for each shape at the first use.
                    measure(contender, 0)
                scores[choice].append(value := measure(contender, 1 + attempt)["value"])
            print(f"tuning {setup.model.name}, {row.title}, {server} {choice}: {value:.1f}", file=sys.stderr)
        bests = [better(values) for values in scores.values()]
        best[setting] = choices[bests.index(better(bests))]
    return {"best": best, "tried": tried}
