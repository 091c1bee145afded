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
    "scaling": (
        "resnet50 1 s float32, 2 hosts, 1000 Mbit/s",
        "With paced devices, ResNet-50 scales at {value:.1f}% on 2 hosts at 1 Gbit/s, against {}.",
        "{peer_value:.1f}% for {peer}",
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
    for name, (case, sentence, phrase) in HEADLINES.items():
        rows = by_case(results.benchmarks.get(name, [])).get(case, [])
        if beside := [phrase.format(**row) for row in rows if row["ratio"]]:
            yield "- " + sentence.format(", and ".join(beside), **rows[0])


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
    if results.machine is None:
        return []
    hardware = results.machine["hardware"]
    if name == "headlines":
        return [f"On {hardware} ([methods](docs/benchmarks.md)):", "", *_headlines(results)]
    setups = {row["peer_setup"] for rows in results.benchmarks.values() for row in rows} - {""}
    versions = sorted({setup.partition(",")[0] for setup in setups})
    return [f"All figures are from one machine: {'; '.join([hardware, *versions])}."]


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
