#!/usr/bin/env python3
"""Draws the README's chart from the output of compare.py that docs/performance.md records."""

from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
# Each bar's label, and the query's name in the tables.
BARS = {
    "Five-term filter, a billion rows": "Five terms on three columns",
    "GROUP BY with 1,000 groups, a billion rows": "1,000 groups",
    "Range count, a billion rows": "Range count, all bits",
    "… with 12 of 32 bits on the GPU": "Range count, 12 bits",
    "… with no GPU": "Range count, no device",
    "TPC-H Q1, scale factor 30": "Q1, all bits",
    "TPC-H Q6, scale factor 30": "Q6, all bits",
    "TPC-H Q14, a join, scale factor 30": "Q14 at scale factor 30",
    "Top 100, a billion rows": "Top 100",
}
LABELS, LONGEST, ROW = 300, 330, 26


def main() -> None:
    rows = [line.strip("| ").split(" | ") for line in (DOCS / "performance.md").read_text().splitlines()]
    recorded = {row[0]: row for row in rows}
    results = {label: (recorded[name][1], recorded[name][-1]) for label, name in BARS.items()}
    scale = LONGEST / max(float(ratio.rstrip("x")) for _, ratio in results.values())
    width, height = LABELS + LONGEST + 130, ROW * (len(results) + 2)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
        "<style>text { font: 13px sans-serif }</style>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        '<text x="10" y="22" style="font-weight: bold">Times faster than DuckDB, on an H100 and 16 cores</text>',
    ]
    for index, (label, (milliseconds, ratio)) in enumerate(results.items()):
        top, length = ROW * (index + 1.5), float(ratio.rstrip("x")) * scale
        lines += [
            f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{label}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{length:.1f}" height="{ROW - 7}" fill="#2f6fb2"/>',
            f'<text x="{LABELS + length + 6:.1f}" y="{top + 14}">{ratio} ({milliseconds} ms)</text>',
        ]
    (DOCS / "speed.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
