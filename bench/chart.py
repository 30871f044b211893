"""Draws docs/survival.svg from the tables of docs/performance.md, so that no figure is kept twice.

python -m bench.chart
"""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs/performance.md"
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "drgrpo", "axes.spines.top": False, "axes.spines.right": False}


def read_cells(text):
    """Every table's cells, by the first cell of their row and the heading of their column."""
    cells = {}
    for table in (block for block in text.split("\n\n") if block.startswith("|")):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        cells |= {(row[0], heading): cell for row in rows for heading, cell in zip(headings, row, strict=True)}
    return cells


def ratios(text):
    """Times as fast at 64 rows, by what is compared."""
    cells = read_cells(text)

    def number(row, column):
        return float(cells[row, column].replace(",", ""))

    def ratio(peer, ours, column):
        return number(peer, column) / number(ours, column)

    return {
        "Kernel: the op, against HF static's attention": ratio("transformers' own", "The op", "64x384"),
        "Layer: our products, against cuBLAS's": number("Qwen2.5-0.5B", "64 rows"),
        "Decoding: HF's loop with the op, against HF static": ratio("HF static", "HF's loop with the op", "64 rows"),
        "Decoding: generate on the engine, against HF static": ratio(
            "HF static", "Plain `generate` with `drgrpo`", "64 rows"
        ),
        "Training step: against HF static and the plain update": ratio(
            "HF static and the plain update", "Our step", "Time, ms"
        ),
    }


def label(ratio):
    return f"{ratio:.2f}x"


def draw(bars, path):
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, 2.8), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh(list(bars), list(bars.values())), list(map(label, bars.values())), padding=4)
        axes.axvline(1, color="black", linestyle=":", linewidth=1)
        axes.set(xlabel="Times as fast, at 64 rows", xlim=(0, 1.15 * max(bars.values())))
        axes.invert_yaxis()
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(ratios(PAGE.read_text(encoding="utf-8")), PAGE.with_name("survival.svg"))
