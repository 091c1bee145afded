"""Draws the recorded rows of `./run bench curve`. Arguments: SVG_FILE ROWS_AS_JSON"""

import json
import sys
from collections import defaultdict

from matplotlib import rcParams
from matplotlib.figure import Figure

from bench.scaling.curve import CASES, TITLE


def main() -> None:
    curves: dict[str, dict[int, float]] = defaultdict(lambda: {1: 100})
    for row in json.loads(sys.argv[2]):
        count = next(case.hosts for case in CASES if str(case) == row["case"])
        curves["Paceline"][count], curves[row["peer"]][count] = row["value"], row["peer_value"]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "scaling"})
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log", base=2)
    for name, curve in curves.items():
        hosts = sorted(curve)
        axes.plot(hosts, [curve[count] for count in hosts], marker="o", label=name)
        axes.set_xticks(hosts, labels=map(str, hosts))
    axes.set(xlabel="Hosts, each with a worker and a server", ylabel="Efficiency, %")
    axes.set_title(TITLE, fontsize="medium")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
