"""Writes the recorded figures into the manual.

They go between `<!-- generated: NAME -->` and `<!-- end -->`. NAME is a benchmark, for its table;
`machine`; `headlines`; or `others`, for the benchmarks that have no table.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from bench.catalogue import SUBJECTS
from bench.harness.peers import peer_program
from bench.harness.processes import run
from bench.results.results_file import Record, Results, by_case
from bench.results.rows import figure

PAGES = ("README.md", "docs/benchmarks.md")
PLOT = "docs/scaling.svg"
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

# For each benchmark: the case that the README shows, its sentence, and the phrase for each peer.
HEADLINES = {
    "scripts": (
        "ResNet-18, 2 hosts at 500 Mbit/s, --wire-dtype bfloat16",
        "With `--wire-dtype bfloat16`, an unchanged DDP script on 2 hosts at 500 Mbit/s trains {}.",
        "{ratio:.1f} times as fast as under {peer} in float32",
    ),
    "goodput": (
        "speed kept",
        "With one of 4 hosts killed every minute, a paced PyTorch job keeps {value:.0f}% of its "
        "speed, against {}.",
        "{peer_value:.0f}% under {peer}",
    ),
    "scaling": (
        "resnet50 1 s float32, 2 hosts, 1000 Mbit/s",
        "With paced devices, ResNet-50 scales at {value:.1f}% on 2 hosts at 1 Gbit/s, against {}.",
        "{peer_value:.1f}% for {peer}",
    ),
    "local_steps": (
        "4 equal workers, traffic",
        "With local steps, paced ResNet-50 on 4 hosts at 50 Mbit/s sends {}.",
        "{ratio:.0f} times fewer bytes than in {peer} mode",
    ),
    "tables": (
        "one-hot, 200 Mbit/s",
        "A click model with 12 one-hot tables on 4 CPU hosts at 200 Mbit/s trains {}.",
        "{ratio:.1f} times as fast as with {peer}",
    ),
    "exchange": (
        "2 workers",
        "Two workers on one host exchange and update ResNet-50's weights {}.",
        "{ratio:.1f} times as fast as with {peer}",
    ),
    "compute": (
        "ResNet-50",
        "ResNet-50 trains on one core {}.",
        "{ratio:.1f} times as fast as in {peer}",
    ),
}


def _headlines(results: Results) -> Iterator[str]:
    for place, (hardware, names) in enumerate(results.by_hardware(HEADLINES).items()):
        if place == 0:
            yield f"On {hardware} ([methods](docs/benchmarks.md)):\n"
        else:
            yield f"\nOn {hardware}:\n"
        for name in names:
            case, sentence, phrase = HEADLINES[name]
            rows = by_case(results.benchmarks[name]).get(case, [])
            rivals = [row for row in rows if row["ratio"] and "computed" not in row["peer"]]
            if beside := [phrase.format(**row) for row in rivals]:
                yield "- " + sentence.format(", and ".join(beside), **rows[0])


def _machines(results: Results) -> Iterator[str]:
    """The machine with the most benchmarks, and then the exceptions."""
    groups = results.by_hardware(SUBJECTS)
    for place, (hardware, names) in enumerate(groups.items()):
        setups = {row["peer_setup"] for name in names for row in results.benchmarks[name]} - {""}
        machine = "; ".join([hardware, *sorted({setup.partition(",")[0] for setup in setups})])
        if place > 0:
            yield f"Those of {', '.join(f'`{name}`' for name in names)} are from {machine}."
        else:
            yield f"{'All' if len(groups) == 1 else 'Most'} figures are from {machine}."


def _commands(rows: list[Record]) -> str:
    return ", ".join(dict.fromkeys(f"`{row['command']}`" for row in rows))


def _table(rows: list[Record]) -> Iterator[str]:
    """A line for each case. A unit or a pace that all rows share stands in the head."""

    def kind(row: Record) -> str:
        return str(row["unit"]) + (", paced" if row["paced"] else "")

    def cell(row: Record, text: str) -> str:
        return f"**{text}, target {row['target']}**" if row["result"] == "MISSED" else text

    shared = len(set(map(kind, rows))) == 1
    yield f"| Case | Paceline{', ' + kind(rows[0]) if shared else ''} | Beside |\n|---|---|---|"
    for case, (first, *others) in by_case(rows).items():
        ours = figure(first["value"]) + ("" if shared else f" {kind(first)}")
        beside = [
            cell(row, f"{row['peer']} {figure(row['peer_value'])} ({row['ratio']:.2f}x)")
            for row in (first, *others)
            if row["ratio"]
        ]
        yield f"| {case} | {ours if first['peer'] else cell(first, ours)} | {'; '.join(beside)} |"


def _others(results: Results, page: str) -> Iterator[str]:
    for name, subject in SUBJECTS.items():
        if f"generated: {name} " not in page:
            rows = results.benchmarks.get(name, [])
            met = [row["result"] == "met" for row in rows if row["target"]]
            score = f" Meets {sum(met)} of {len(met)} targets." if met else ""
            yield f"- {_commands(rows) or f'`./run bench {name}`'}: {subject}{score}"


def _block(name: str, results: Results, page: str) -> list[str]:
    if name == "others":
        return list(_others(results, page))
    if name in SUBJECTS:
        if not (rows := results.benchmarks.get(name)):
            return [f"`./run bench {name}` measures this. No figures are recorded."]
        plot = ["![Efficiency against hosts, with paced devices](scaling.svg)"]
        return [f"{_commands(rows)}:", "", *(plot if name == "curve" else _table(rows))]
    return list(_headlines(results) if name == "headlines" else _machines(results))


def fill(page: str, results: Results) -> str:
    """The page, with its generated blocks written anew."""
    return BLOCK.sub(lambda m: m[1] + "\n".join([*_block(m[2], results, page), m[3]]), page)


def write_pages(results: Results, root: Path, redraw: bool) -> None:
    """`redraw` is for the plot, which needs Matplotlib."""
    for name in PAGES:
        page = (root / name).read_text(encoding="utf-8")
        (root / name).write_text(fill(page, results), encoding="utf-8")
    if "curve" not in results.benchmarks:
        (root / PLOT).unlink(missing_ok=True)
    elif redraw:
        rows = json.dumps(results.benchmarks["curve"])
        run(*peer_program("torch", "results.plot"), root / PLOT, rows)
