"""What a diagram is made of, and its SVG. The origin is at the top left, and units are pixels."""

from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

INK = "#1f2933"
FONT_FAMILY = "DejaVu Sans, Verdana, sans-serif"


class Style(NamedTuple):
    """Styles differ in weight or dashes too, so that none depends on colour alone."""

    stroke: str
    fill: str = "#ffffff"
    width: float = 1.2
    dashes: tuple[float, ...] = ()


PLAIN = Style("#616e7c", "#f5f7fa")
ALLOCATED = Style("#0b5cad", "#e3f0fc", 2.2)
UNALLOCATED = Style("#7b8794", "#ffffff", 1.2, (2, 3))
LINKED = Style("#1a7f4b", "#e4f6ec", 3)
FAULTY = Style("#b42318", "#fdecea", 3, (7, 4))


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    style: Style


class Polyline(NamedTuple):
    points: tuple[tuple[float, float], ...]
    style: Style


class Label(NamedTuple):
    x: float
    y: float  # of its middle
    text: str
    size: float = 11
    is_bold: bool = False
    is_centred: bool = True
    has_backing: bool = False  # it lies on a line


@dataclass
class Drawing:
    """Lines are drawn first, then boxes, then labels."""

    description: str
    width: float = 0
    height: float = 0
    lines: list[Polyline] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def box(self, box: Box, title: str, *details: str) -> None:
        self.boxes.append(box)
        x, top = box.x + box.width / 2, box.y + box.height / 2 - 7 * len(details)
        self.labels.append(Label(x, top, title, 12 if box.height > 24 else 10, box.height > 24))
        self.labels += [Label(x, top + 14 * (n + 1), text, 10) for n, text in enumerate(details)]

    def line(self, style: Style, *points: tuple[float, float]) -> None:
        self.lines.append(Polyline(points, style))


def to_svg(drawing: Drawing) -> str:
    width, height = f"{drawing.width:g}", f"{drawing.height:g}"
    lines = (
        f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in line.points)}" fill="none" '
        f"{_stroke(line.style)}/>"
        for line in drawing.lines
    )
    boxes = (
        f'<rect x="{box.x:g}" y="{box.y:g}" width="{box.width:g}" height="{box.height:g}" rx="5" '
        f'fill="{box.style.fill}" {_stroke(box.style)}/>'
        for box in drawing.boxes
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{FONT_FAMILY}" fill="{INK}">',
            f"<title>{escape(drawing.description)}</title>",
            f'<rect width="{width}" height="{height}" fill="#ffffff"/>',
            *lines,
            *boxes,
            *map(_text, drawing.labels),
            "</svg>\n",
        ]
    )


def _stroke(style: Style) -> str:
    dashes = f' stroke-dasharray="{" ".join(map(str, style.dashes))}"' if style.dashes else ""
    return f'stroke="{style.stroke}" stroke-width="{style.width}"{dashes}'


def _text(label: Label) -> str:
    attributes = [
        f'x="{label.x:.1f}" y="{label.y + 0.35 * label.size:.1f}" font-size="{label.size}"'
    ]
    if label.is_centred:
        attributes.append('text-anchor="middle"')
    if label.is_bold:
        attributes.append('font-weight="bold"')
    attributes += [
        'stroke="#ffffff" stroke-width="7" stroke-linejoin="round" paint-order="stroke"'
    ] * label.has_backing
    return f"<text {' '.join(attributes)}>{escape(label.text)}</text>"
