#!/usr/bin/env python3
"""Plots the JSON of onehop-bench, `make compare` or `onehop-probe --check`.

onehop-bench --json >run.json && bench/plot.py run.json -o run.png
bench/plot.py before.json after.json -o both.svg
"""

import argparse
import io
import sys
from pathlib import Path

from plot_data import BadInput, Chart, Grid, Pairs, Series, overlay, printable, read

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
except ImportError as missing:
    sys.exit(f"plot.py: {missing}; install it with `pip install matplotlib`")

FORMATS = ("png", "svg", "pdf")
MOST_LABELLED_RANKS = 16
MARKERS = "osD^vP"


def size_words(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} GiB"


def draw_series(axes: Axes, series: Series, style: int) -> None:
    sizes = sorted(series.times)
    times = [series.times[size] for size in sizes]
    if series.is_floor:
        axes.plot(sizes, times, "--", color="0.45", marker=".", label=series.label)
        return
    color = f"C{style % 10}"
    marker = MARKERS[style % len(MARKERS)]
    axes.plot(sizes, times, color=color, marker=marker, markersize=4, label=series.label)
    if series.p99:
        tails = [series.p99.get(size, series.times[size]) for size in sizes]
        axes.fill_between(sizes, times, tails, color=color, alpha=0.15, linewidth=0)


def label_axes(axes: Axes, panel: list[Series]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_words(size)))
    low, high = axes.get_ylim()
    steps = [1] if high > 300 * low else [1, 2, 5] if high > 5 * low else range(1, 10)
    axes.yaxis.set_major_locator(LogLocator(subs=list(steps)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda time, _: f"{time:,g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("message size")
    shaded = any(series.p99 for series in panel)
    axes.set_ylabel("µs per call (median" + (", shaded up to p99)" if shaded else ")"))
    axes.grid(alpha=0.3)
    # Given by hand, since a label that starts with "_" would otherwise be dropped.
    axes.legend(axes.get_lines(), [series.label for series in panel], frameon=False)


def draw_chart(chart: Chart) -> Figure:
    columns = min(len(chart.panels), 4)
    rows = -(-len(chart.panels) // columns)
    figure = Figure(figsize=(2.5 + 4.5 * columns, 4.4 * rows), layout="constrained")
    panels = chart.panels.values()
    labels = list(dict.fromkeys(s.label for panel in panels for s in panel if not s.is_floor))
    for index, (collective, panel) in enumerate(chart.panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=collective)
        for series in panel:
            draw_series(axes, series, 0 if series.is_floor else labels.index(series.label))
        label_axes(axes, panel)
    return figure


def draw_grid(axes: Axes, pairs: Pairs, grid: Grid) -> None:
    ranks = range(len(pairs.labels))
    cells = [[grid.values.get((a, b), float("nan")) for b in ranks] for a in ranks]
    # From zero, so that a healthy machine is of one colour.
    image = axes.imshow(cells, cmap="Blues", vmin=0)
    axes.figure.colorbar(image, ax=axes, shrink=0.8)
    size = min(10, 280 / len(ranks))
    axes.set_xticks(ranks, pairs.labels, rotation=90, fontsize=size)
    axes.set_yticks(ranks, pairs.labels, fontsize=size)
    axes.set_title(grid.title)
    for a, b in pairs.flagged:
        axes.add_patch(Rectangle((b - 0.46, a - 0.46), 0.92, 0.92, fill=False, ec="red", lw=1.5))
    if len(ranks) > MOST_LABELLED_RANKS:
        return
    middle = max(grid.values.values()) / 2
    for a, b in grid.values.keys() | pairs.flagged:
        value = grid.values.get((a, b), 0)
        text = f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value else "failed"
        color = "white" if value > middle else "black"
        axes.text(b, a, text, ha="center", va="center", color=color, size=min(9, 80 / len(ranks)))


def draw_pairs(pairs: Pairs) -> Figure:
    figure = Figure(figsize=(6.4 * len(pairs.grids), 5.8), layout="compressed")
    for index, grid in enumerate(pairs.grids):
        draw_grid(figure.add_subplot(1, len(pairs.grids), index + 1), pairs, grid)
    if pairs.flagged:
        figure.supxlabel("A red frame marks an outlier or a failed pair.", size="medium")
    return figure


def load(files: list[Path], collective: str | None) -> Chart | Pairs:
    pictures = [(file, read(file)) for file in files]
    charts = [(file, picture) for file, picture in pictures if isinstance(picture, Chart)]
    if len(charts) < len(files):
        if len(files) > 1 or collective:
            raise BadInput("a probe's file is plotted alone, and has no --collective")
        return pictures[0][1]
    chart = overlay(charts)
    if collective is None:
        return chart
    name = collective.strip().lower().replace("_", "-")
    if name not in chart.panels:
        raise BadInput(f"there is no {collective!r}; choose from {', '.join(chart.panels)}")
    return Chart(chart.title, {name: chart.panels[name]})


def plot(files: list[Path], output: Path, collective: str | None, title: str | None) -> None:
    kind = output.suffix[1:].lower()
    if kind not in FORMATS:
        raise BadInput(f"{output}: the name must end in one of .{', .'.join(FORMATS)}")
    picture = load(files, collective)
    # A "$" in a label stays a "$", and the same figures give the same SVG.
    matplotlib.rcParams["text.parse_math"] = False
    matplotlib.rcParams["text.usetex"] = False
    matplotlib.rcParams["svg.fonttype"] = "none"
    matplotlib.rcParams["svg.hashsalt"] = "onehop"
    figure = draw_chart(picture) if isinstance(picture, Chart) else draw_pairs(picture)
    figure.suptitle(printable(title) if title else picture.title, size="medium")
    drawn = io.BytesIO()
    undated = {"Date": None} if kind == "svg" else None
    figure.savefig(drawn, format=kind, dpi=130, bbox_inches="tight", metadata=undated)
    output.write_bytes(drawn.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a PNG, SVG or PDF file")
    parser.add_argument("--collective", help="plot only this one")
    parser.add_argument("--title", help="in place of the machine and the method")
    given = parser.parse_args()
    try:
        plot(given.files, given.output, given.collective, given.title)
    except BadInput as error:
        sys.exit(f"plot.py: {error}")
    except OSError as error:
        sys.exit(f"plot.py: {error.filename or given.output}: {error.strerror}")


if __name__ == "__main__":
    main()
