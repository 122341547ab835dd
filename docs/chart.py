"""Draws docs/speed.svg from the tables of docs/performance.md, so that each figure stands once."""

import re
from pathlib import Path

CHART = Path(__file__).with_name("speed.svg")
ROW = re.compile(r"^\| ([^|]+) \|.*\| \*\*([\d.]+)x\*\* \|", re.MULTILINE)
WIDTH, LEFT, LONGEST, LINE = 720, 250, 400, 28


def chart() -> str:
    rows = ROW.findall(CHART.with_name("performance.md").read_text())
    unit, height = LONGEST / max(float(speed) for _, speed in rows), LINE * (len(rows) + 2)
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for number, (work, speed) in enumerate(rows, 1):
        peer, colour = ("llama.cpp", "#d08a2e") if "Serving" in work else ("TRL", "#2f6fb3")
        y, length = LINE * number, round(unit * float(speed))
        parts += [
            f'<text x="{LEFT - 10}" y="{y}" text-anchor="end">{work}, against {peer}</text>',
            f'<rect x="{LEFT}" y="{y - 14}" width="{length}" height="18" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8}" y="{y}">{speed}x</text>',
        ]
    level = LEFT + round(unit)
    parts += [
        f'<path d="M{level} 8V{height - LINE - 14}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - LINE}" text-anchor="middle">as fast as the peer</text>',
    ]
    frame = f'width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="13"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
