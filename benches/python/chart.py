"""The rates as one small SVG. Its colours suit both light and dark pages."""

from statistics import median

from loaders import WORKERS
from report import short
from tables import best_peer
from throughput import PINLANE, TORCH, Result

_TEXT = "#737d87"
_SERIES = {"pinlane": "#2f81f7", "best other": "#c9822b", "torch's DataLoader": "#8b949e"}
_WIDTH, _LEFT, _LONGEST, _TOP, _BAR, _GAP = 700, 185, 350, 54, 12, 10


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{text}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'


def draw(results: dict[str, Result]) -> str:
    title = f"Batches/s with {WORKERS} workers; each workload on its own scale"
    parts = [f"<title>{title}</title>", _text(_LEFT, 16, title, ' font-size="13"')]
    for place, (name, colour) in enumerate(_SERIES.items()):
        x = _LEFT + 95 * place
        parts += [_bar(x, 28, _BAR - 2, colour), _text(x + 15, 37, name)]
    y = _TOP
    for name, result in results.items():
        peer = best_peer(result)
        assert peer is not None
        rates = [median(result.rounds[it]["rate"]) for it in (PINLANE, peer, TORCH)]
        notes = [f"({short(rates[0] / rates[2])}x torch)", f"({peer})", ""]
        parts.append(_text(_LEFT - 8, y + 1.75 * _BAR, name, ' text-anchor="end" font-size="12"'))
        for rate, note, colour in zip(rates, notes, _SERIES.values(), strict=True):
            width = _LONGEST * rate / max(rates)
            label = _text(_LEFT + width + 5, y + 9, f"{short(rate)} {note}".strip())
            parts += [_bar(_LEFT, y, width, colour), label]
            y += _BAR
        y += _GAP
    size = f'width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
    style = f'font-family="sans-serif" font-size="11" fill="{_TEXT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([head, *parts, "</svg>\n"])
