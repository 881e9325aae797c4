"""A page that plots designs' errors against their areas. It needs no script and no network."""

import math
from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

_WIDTH, _HEIGHT = 560, 320
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em; color: #1c2330 }
pre { background: #f3f5f8; padding: 1em; white-space: pre-wrap } text { font-size: 12px } line { stroke: #d5dae2 }
circle { fill: #1d4ed8 }
"""


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _plot(points: Sequence[tuple[str, float, float]]) -> Iterator[str]:
    widest, powers = max(area for _, area, _ in points) * 1.15 or 1, [math.log10(error) for *_, error in points]
    low, high, width = math.floor(min(powers)), math.floor(max(powers)) + 1, _WIDTH + 110
    yield f'<svg role="img" aria-label="Error against area" width="{width}" viewBox="-70 -15 {width} {_HEIGHT + 65}">'
    for power in range(low, high + 1):
        y = (high - power) / (high - low) * _HEIGHT
        yield f'<line x2="{_WIDTH}" y1="{y:.0f}" y2="{y:.0f}"/>{_text(-8, y + 4, f"1e{power}", "end")}'
    for share in np.linspace(0, 1, 5):
        yield _text(share * _WIDTH, _HEIGHT + 20, f"{float(f'{share * widest:.3g}'):,.0f}")
    for (label, area, _), height in zip(points, powers, strict=True):
        x, y = area / widest * _WIDTH, (high - height) / (high - low) * _HEIGHT
        yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5"/>{_text(x + 9, y - 5, label, "start")}'
    yield _text(_WIDTH / 2, _HEIGHT + 42, "Area")
    yield f'<g transform="rotate(-90)">{_text(-_HEIGHT / 2, -55, "RMS error against f64")}</g></svg>'


def page_of(points: Sequence[tuple[str, float, float]], text: str) -> str:
    """Each point has a label, an area and an error."""
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Error and area</title><style>{_STYLE}</style>'
    plot = _plot(points) if points else ["<p>No design has both an area and an error to plot.</p>"]
    return "\n".join([head, "<h1>Error and area</h1>", *plot, f"<pre>{escape(text)}</pre></html>\n"])
