"""A model's results as SVG: a small bar chart for each row."""

from html import escape

from servers import figure

from .rows import ROWS
from .setup import CLUSTER, FORCED, PEER, TITLES, UNIFIED, Json

COLORS = {CLUSTER: "#1f6fb5", FORCED: "#63b0e3", UNIFIED: "#a8d2f0", PEER: "#a0a0a0"}
PANEL_WIDTH, PANEL_HEIGHT, COLUMNS = 440, 135, 2
LABEL_WIDTH, BAR_WIDTH, BAR_PITCH = 140, 220, 23
MARGIN, HEADING_HEIGHT = 16, 44


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def panel(x: int, y: int, row_name: str, servers: Json) -> list[str]:
    row, servers = ROWS[row_name], {name: servers[name] for name in TITLES if name in servers}
    values = {name: [it["value"] for it in result["rounds"]] for name, result in servers.items()}
    scale = BAR_WIDTH / (max(map(max, values.values())) or 1)
    parts, left = [text(x, y, f"{row.title}, {row.unit}", ' font-weight="bold"')], x + LABEL_WIDTH
    for at, (name, result) in enumerate(servers.items()):
        top, width = y + 10 + at * BAR_PITCH, scale * result["median"]
        low, high = (left + scale * end(values[name]) for end in (min, max))
        parts += [
            text(x, top + 13, TITLES[name]),
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="17" fill="{COLORS[name]}"/>',
            f'<path d="M{low:.1f} {top + 8.5}H{high:.1f}" stroke="#222"/>',
            text(high + 6, top + 13, figure(result["median"])),
        ]
    return parts


def svg(model: str, rows: Json) -> str:
    width, height = MARGIN + COLUMNS * PANEL_WIDTH, HEADING_HEIGHT + PANEL_HEIGHT * -(-len(rows) // COLUMNS)
    heading = f"{model}. Bars are medians, and lines span the rounds. Longer is better, but for the gap."
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>', text(MARGIN, 26, heading)]
    for at, (name, result) in enumerate(rows.items()):
        x, y = MARGIN + at % COLUMNS * PANEL_WIDTH, MARGIN + HEADING_HEIGHT + at // COLUMNS * PANEL_HEIGHT
        parts += panel(x, y, name, result["servers"])
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])
