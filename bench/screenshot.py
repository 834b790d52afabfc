#!/usr/bin/env python3
"""Turn a capture of a terminal into SVG. It made docs/top.svg.

example, with `baton top` in a tmux pane:
  tmux capture-pane -e -p | bench/screenshot.py > docs/top.svg
"""

import itertools
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape

CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 19, 14
BACKGROUND, FOREGROUND = "#16181d", "#d7dae0"
PALETTE = ["#16181d", "#e06c75", "#98c379", "#e5c07b", "#61afef", "#c678dd", "#56b6c2", FOREGROUND]
# Each block character's height in eighths, and its opacity. They are drawn as rectangles, because fonts leave gaps
# between them.
BLOCKS = {block: (at + 1, 1.0) for at, block in enumerate("▁▂▃▄▅▆▇")} | {"█": (7, 1.0), "▒": (7, 0.4)}


@dataclass(frozen=True)
class Style:
    color: str = FOREGROUND
    is_bold: bool = False
    is_dim: bool = False
    is_reversed: bool = False

    def after(self, sequence: str) -> "Style":
        style, codes = self, (int(code or 0) for code in sequence.split(";"))
        for code in codes:
            if code == 38:
                _, index = next(codes), next(codes)
                code = 30 + index % len(PALETTE)
            changed = {
                0: Style(),
                1: replace(style, is_bold=True),
                2: replace(style, is_dim=True),
                7: replace(style, is_reversed=True),
                39: replace(style, color=FOREGROUND),
            }
            style = replace(style, color=PALETTE[code - 30]) if 30 <= code < 38 else changed.get(code, style)
        return style


def cells(capture: str) -> Iterator[list[tuple[str, Style]]]:
    """Line by line. A style lasts across lines."""
    style = Style()
    for line in capture.splitlines():
        row = []
        for match in re.finditer(r"\x1b\[([\d;]*)m|.", line):
            if match[1] is None:
                row.append((match[0], style))
            else:
                style = style.after(match[1])
        yield row


def rectangle(column: int, columns: int, bottom: float, height: float, color: str, opacity: float = 1) -> str:
    place = f'x="{MARGIN + column * CELL_WIDTH:.1f}" y="{bottom - height:.1f}"'
    return (
        f'<rect {place} width="{columns * CELL_WIDTH:.1f}" height="{height:.1f}" fill="{color}" opacity="{opacity}"/>'
    )


def shapes(row: list[tuple[str, Style]], bottom: float, columns: int) -> Iterator[str]:
    if row and row[0][1].is_reversed:
        yield rectangle(0, columns, bottom, CELL_HEIGHT, FOREGROUND)
    column = 0
    for (kind, style), group in itertools.groupby(row, lambda it: (it[0] if it[0] in (*BLOCKS, " ") else "", it[1])):
        word, opacity = "".join(character for character, _ in group), 0.6 if style.is_dim else 1
        if kind in BLOCKS:
            eighths, shade = BLOCKS[kind]
            yield rectangle(column, len(word), bottom - 1, CELL_HEIGHT * eighths / 8, style.color, shade * opacity)
        elif not kind:
            # A place for each character, so that the columns line up in any font.
            places = " ".join(f"{MARGIN + (column + at) * CELL_WIDTH:.1f}" for at in range(len(word)))
            look = f'fill="{BACKGROUND if style.is_reversed else style.color}" opacity="{opacity}"'
            look += ' font-weight="bold"' if style.is_bold else ""
            yield f'<text x="{places}" y="{bottom - 5}" {look}>{escape(word)}</text>'
        column += len(word)


def main() -> None:
    rows = list(cells(sys.stdin.read()))
    if not (columns := max(map(len, rows), default=0)):
        sys.exit("the capture on stdin is empty")
    width, height = round(2 * MARGIN + columns * CELL_WIDTH), 2 * MARGIN + len(rows) * CELL_HEIGHT
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="14"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" {font}>')
    print(f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>\n<g shape-rendering="crispEdges">')
    for at, row in enumerate(rows):
        print("".join(shapes(row, MARGIN + (at + 1) * CELL_HEIGHT, columns)))
    print("</g>\n</svg>")


if __name__ == "__main__":
    main()
