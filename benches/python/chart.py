"""The summary as one small SVG. Its colours suit both light and dark pages."""

from html import escape

from loaders import WORKERS
from report import short
from summary import Line

_TEXT = "#737d87"
_SERIES = {"pinlane": "#2f81f7", "torch": "#8b949e"}
_WIDTH, _LEFT, _LONGEST, _TOP, _BAR, _GAP = 740, 285, 340, 46, 12, 8


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'


def draw(groups: dict[str, list[Line]]) -> str:
    title = f"Batches/s with {WORKERS} workers; each job on its own scale"
    parts = [f"<title>{title}</title>", _text(_LEFT, 16, title, ' font-size="13"')]
    for place, (name, colour) in enumerate(_SERIES.items()):
        x = _LEFT + 95 * place
        parts += [_bar(x, 28, _BAR - 2, colour), _text(x + 15, 37, name)]
    y, label_style = _TOP, ' text-anchor="end" font-size="12"'
    for heading, lines in groups.items():
        parts.append(_text(_LEFT - 8, y + _BAR, heading, f'{label_style} font-weight="bold"'))
        y += _BAR + _GAP
        for line in lines:
            parts.append(_text(_LEFT - 8, y + 1.25 * _BAR, line.label, label_style))
            rates, notes = (line.ours, line.theirs), (f" ({line.gain})", "")
            for rate, note, colour in zip(rates, notes, _SERIES.values(), strict=True):
                width = _LONGEST * rate / max(rates)
                figure = _text(_LEFT + width + 5, y + 9, short(rate) + note)
                parts += [_bar(_LEFT, y, width, colour), figure]
                y += _BAR
            y += _GAP
    size = f'width="{_WIDTH}" height="{y}" viewBox="0 0 {_WIDTH} {y}"'
    style = f'font-family="sans-serif" font-size="11" fill="{_TEXT}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([head, *parts, "</svg>\n"])
