"""Draws the charts of docs/performance.md from its figures, so that each stands once."""

import json
import math
import re
from pathlib import Path

DOCS = Path(__file__).parent
ROW = re.compile(r"^\| ([^|]+) \|.*?\| (?:(\w+): )?[^|]+\| \*\*([\d.]+)x\*\* \|", re.MULTILINE)
WIDTH, LEFT, LONGEST, LINE = 720, 290, 360, 28
BLUE, ORANGE = "#2f6fb3", "#d08a2e"
PANEL_WIDTH, PANEL_HEIGHT, MARGIN = 280, 200, 55

Point = tuple[float, float]


def svg(height: int, parts: list[str]) -> str:
    frame = f'width="{WIDTH}" height="{height}"'
    font = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>'
    return "\n".join([head, f'<rect {frame} fill="white"/>', *parts, "</svg>\n"])


def text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "black") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def speed() -> str:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    unit, height = LONGEST / max(float(ratio) for *_, ratio in rows), LINE * (len(rows) + 2)
    parts = []
    for number, (work, trainer, ratio) in enumerate(rows, 1):
        peer, colour = (trainer, BLUE) if trainer else ("llama.cpp", ORANGE)
        y, length = LINE * number, round(unit * float(ratio))
        parts += [
            text(LEFT - 10, y, f"{work}, against {peer}", "end"),
            f'<rect x="{LEFT}" y="{y - 14}" width="{length}" height="18" fill="{colour}"/>',
            text(LEFT + length + 8, y, f"{ratio}x", "start"),
        ]
    level = LEFT + round(unit)
    parts += [
        f'<path d="M{level} 8V{height - LINE - 14}" stroke="black" stroke-dasharray="3"/>',
        text(level, height - LINE, "as fast as the peer"),
    ]
    return svg(height, parts)


def panel(left: int, title: str, tick: int, curves: list[tuple[str, list[Point]]]) -> list[str]:
    """Draws curves of accuracy, each in its colour, over an axis with a mark at every `tick`."""
    end = tick * math.ceil(max(x for _, points in curves for x, _ in points) / tick)

    def place(x: float, accuracy: float) -> Point:
        return left + PANEL_WIDTH * x / end, MARGIN - 20 + PANEL_HEIGHT * (1 - accuracy)

    def line(points: list[Point], colour: str) -> str:
        path = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'

    bottom = place(0, 0)[1]
    parts = [text(left + PANEL_WIDTH / 2, bottom + 38, title)]
    parts += [text(place(x, 0)[0], bottom + 18, x) for x in range(0, end + 1, tick)]
    for level in (fifth / 5 for fifth in range(6)):
        label = text(left - 6, place(0, level)[1] + 4, f"{level:.0%}", "end")
        parts += [line([(0, level), (end, level)], "#e4e4e4"), label]
    return parts + [line(points, colour) for colour, points in curves]


def time_to_result() -> str:
    """Draws benchmarks/time_to_result.py's points, which are a step, its seconds and its score."""
    runs = json.loads((DOCS / "time_to_result.json").read_text())
    colours = {"TRL": ORANGE, "AReno": BLUE}
    parts = [text(MARGIN, 18, "Held-out accuracy, one line for each seed", "start")]
    for index, (side, colour) in enumerate(colours.items()):
        parts.append(text(WIDTH - 30 - 50 * index, 18, side, "end", colour))
    for axis, (title, tick) in enumerate([("Steps", 8), ("Seconds of training", 200)]):
        curves = [
            (colour, [(point[axis], point[2]) for point in run])
            for side, colour in colours.items()
            for run in runs[side]
        ]
        parts += panel(MARGIN + axis * WIDTH // 2, title, tick, curves)
    return svg(PANEL_HEIGHT + MARGIN + 30, parts)


CHARTS = {DOCS / "speed.svg": speed, DOCS / "time_to_result.svg": time_to_result}

if __name__ == "__main__":
    for path, draw in CHARTS.items():
        path.write_text(draw())
