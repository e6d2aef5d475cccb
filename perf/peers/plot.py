"""Draws a two-rank all-reduce's time and bus bandwidth against its size."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter
from ratios import Comparison, name_size

# These stay apart for readers who are colour-blind.
OWN_COLOUR = "#0072b2"
PEER_COLOURS = ("#d55e00", "#cc79a7", "#009e73", "#e69f00", "#777777")


def draw(path: Path, ordinary: Comparison, symmetric: Comparison) -> None:
    lines = [("rlx", ordinary.microseconds, OWN_COLOUR, "-", 2.2)]
    lines.append(("rlx, symmetric memory", symmetric.microseconds, OWN_COLOUR, "--", 2.2))
    for name, colour in zip(ordinary.ratios, PEER_COLOURS, strict=False):
        lines.append((name, ordinary.rival_microseconds(name), colour, "-", 1.2))

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    time, bandwidth = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for name, times, colour, dashes, width in lines:
        rates = [size / microseconds / 1e3 for size, microseconds in times.items()]
        for axes, values in ((time, list(times.values())), (bandwidth, rates)):
            axes.plot(list(times), values, dashes, color=colour, linewidth=width, label=name)

    for axes, label in ((time, "Time (µs)"), (bandwidth, "Bus bandwidth (GB/s)")):
        axes.set_xscale("log", base=2)
        ticks = list(ordinary.microseconds)[3::4]
        axes.set_xticks(ticks, [name_size(size) for size in ticks])
        axes.set_ylabel(label)
        axes.grid(alpha=0.25)
    time.set_yscale("log")
    time.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    time.legend(frameon=False)
    bandwidth.set_ylim(bottom=0)
    figure.suptitle("All-reduce of floats in host memory, two ranks on one node")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "rlx"}):
        figure.savefig(path, metadata={"Date": None})
