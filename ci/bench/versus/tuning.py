"""Finds each server's best settings for a row, and remembers them."""

import json
import sys
from pathlib import Path

from .contenders import running
from .rows import ROWS
from .setup import Json, Settings, Setup, machine


def best_settings(cache: Path, setup: Setup, row_name: str, server: str) -> Settings:
    row = ROWS[row_name]
    start = best_settings(cache, setup, row.starts_from, server) if row.starts_from else {}
    if server not in row.axes:
        return start
    key = f"{machine()}; {setup.model.name}; lengths over {setup.shrink}; {row_name}; {server}"
    key += f"; {row.flags[server]}; {row.axes[server]}"
    known: Json = json.loads(cache.read_text()) if cache.exists() else {}
    if key not in known:
        known[key] = tune(setup, row_name, server, start)
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps(known, indent=2) + "\n")
    return dict(known[key]["best"])


def tune(setup: Setup, row_name: str, server: str, start: Settings) -> Json:
    """Varies one setting at a time, and keeps what is better."""
    row = ROWS[row_name]
    measure, better = row.tuning_measure or row.measure, min if row.is_lower_better else max
    tried: dict[str, float] = {}

    def score(settings: Settings) -> float:
        name = " ".join(settings.values())
        if name not in tried:
            with running(setup, server, row.flags[server], settings) as contender:
                tried[name] = better(measure(contender, 1 + attempt)["value"] for attempt in range(row.tries))
            print(f"tuning {setup.model.name}, {row_name}, {server} {name}: {tried[name]:.1f}", file=sys.stderr)
        return tried[name]

    best = {setting: choices[0] for setting, choices in row.axes[server].items()} | start
    for setting, choices in row.axes[server].items():
        best = better([best | {setting: choice} for choice in choices], key=score)
    return {"best": best, "tried": tried}
