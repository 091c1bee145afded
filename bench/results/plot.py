"""Draws curves of efficiency, given as {name: {hosts: percent}}.

Usage: scaling_plot.py SVG_FILE TITLE CURVES_JSON
"""

import json
import sys

from matplotlib import rcParams
from matplotlib.figure import Figure


def main() -> None:
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "scaling"})
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    for name, curve in json.loads(sys.argv[3]).items():
        hosts = [int(count) for count in curve]
        axes.plot(hosts, list(curve.values()), marker="o", label=name)
        axes.set_xticks(hosts, labels=list(curve))
    axes.set(xlabel="Hosts, each with a worker and a server", ylabel="Efficiency, %")
    axes.set_title(sys.argv[2], fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
