"""Generates docs/speed.svg from the job table of docs/performance.md.

Usage: python benches/peers/chart.py"""

import re
from html import escape
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).resolve().parents[2] / "docs"
TITLES = {
    "validate": "Validate a 512³ CT",
    "nnunet": "Segment it with nnU-Net",
    "photo": "Segment a 4K image",
}
# Dimensions in pixels.
BAR_LEFT = 220
MAX_BAR_LENGTH = 380
ROW_HEIGHT = 22


def format_svg_text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 15}" {style}>{escape(content)}</text>'


def render_chart(table: str) -> str:
    """Returns an SVG bar chart of the job rows in `table`. Each job has its own time scale."""
    elements, y = [], 8
    for job, title in TITLES.items():
        rows = re.findall(rf"^\| {job} \| (.+?) \| ([\d.]+) s \| ([\d.]+) GiB", table, re.MULTILINE)
        max_seconds = max(float(seconds) for _, seconds, _ in rows)
        elements.append(format_svg_text(12, y, title, 'font-weight="bold"'))
        for tool, seconds, memory in rows:
            y, length = y + ROW_HEIGHT, MAX_BAR_LENGTH * float(seconds) / max_seconds
            color = "#0969da" if tool == "slabwise" else "#afb8c1"
            elements += [
                format_svg_text(BAR_LEFT - 8, y, tool, 'text-anchor="end"'),
                (
                    f'<rect x="{BAR_LEFT}" y="{y + 2}"'
                    f' width="{length:.0f}" height="17" fill="{color}"/>'
                ),
                format_svg_text(
                    BAR_LEFT + length + 6, y, f"{float(seconds):.0f} s, {float(memory):.1f} GiB"
                ),
            ]
        y += ROW_HEIGHT + 10
    size = f'width="{BAR_LEFT + MAX_BAR_LENGTH + 130}" height="{y}"'
    opening_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([opening_tag, f'<rect {size} fill="white"/>', *elements, "</svg>\n"])


if __name__ == "__main__":
    (DOCS_DIRECTORY / "speed.svg").write_text(
        render_chart((DOCS_DIRECTORY / "performance.md").read_text("utf-8")), "utf-8"
    )
