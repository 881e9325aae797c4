"""A page that plots each formula's error against each of its inputs. It needs no script and no network."""

from collections.abc import Iterator, Sequence
from html import escape

import numpy as np

from tilewright.accuracy.formula import BITS, Errors, Floats, Improvement
from tilewright.accuracy.operators import ordinals

_WIDTH, _HEIGHT, _BINS, _DOTS = 400, 150, 48, 300
_CAPTIONS = {BITS: "all bit patterns"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 980px; margin: 2em auto; padding: 0 1em; color: #1c2330 }
pre { background: #f3f5f8; padding: 1em; white-space: pre-wrap; overflow-wrap: anywhere }
figure { display: inline-block; margin: 0 0 1em } figcaption { text-align: center } text { font-size: 11px }
line { stroke: #d5dae2 } polyline { fill: none; stroke-width: 2 } circle { stroke: none; opacity: .25 }
.before { color: #c2410c; stroke: #c2410c; fill: #c2410c } .after { color: #1d4ed8; stroke: #1d4ed8; fill: #1d4ed8 }
"""


def _curve(kind: str, across: Floats, down: Floats) -> str:
    """Some of the points, and the mean of each strip."""
    strips = np.minimum(across * _BINS // _WIDTH, _BINS - 1)
    means = (f"{across[strips == n].mean():.0f},{down[strips == n].mean():.0f}" for n in np.unique(strips))
    dots = (f'<circle cx="{x:.0f}" cy="{y:.0f}" r="1.5"/>' for x, y in zip(across[:_DOTS], down, strict=False))
    return f'<g class="{kind}">{"".join(dots)}<polyline points="{" ".join(means)}"/></g>'


def _plot(found: Improvement, variable: str, way: str, errors: Errors) -> Iterator[str]:
    x, bits = errors.points[variable], found.formula.dtype.bits
    places = ordinals(x, found.formula.dtype).astype(float) if way == BITS else x / 2
    across = (places - places.min()) / (np.ptp(places) or 1) * _WIDTH
    yield f'<figure><svg width="{_WIDTH + 80}" viewBox="-45 -10 {_WIDTH + 80} {_HEIGHT + 35}" role="img">'
    for share in np.linspace(0, 1, 5):
        y, nearest = (1 - share) * _HEIGHT, abs(across - share * _WIDTH).argmin()
        yield f'<line x2="{_WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text x="-8" y="{y + 4}" text-anchor="end">{share * bits:.0f}</text>'
        yield f'<text x="{across[nearest]:.0f}" y="{_HEIGHT + 18}" text-anchor="middle">{x[nearest]:.3g}</text>'
    yield from (_curve(kind, across, (1 - getattr(errors, kind) / bits) * _HEIGHT) for kind in ("before", "after"))
    yield f"</svg><figcaption><b>{escape(variable)}</b>, {_CAPTIONS.get(way, way)}</figcaption></figure>"


def page_of(results: Sequence[tuple[str, str, Improvement]]) -> str:
    """Each has a title, its printed text, and what was found."""
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Bits of error</title><style>{_STYLE}</style>'
    ]
    parts.append('<h1>Bits of error, <span class="before">before</span> and <span class="after">after</span></h1>')
    for title, text, found in results:
        parts.append(f"<h2>{escape(title)}</h2><pre>{escape(text)}</pre>")
        for variable in found.formula.variables:
            parts += (part for way, errors in found.errors.items() for part in _plot(found, variable, way, errors))
    return "\n".join([*parts, "</html>\n"])
