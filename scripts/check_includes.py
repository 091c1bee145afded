"""Checks that #include lines follow the arrows between folders, and that no folder is crowded.

Usage, from the repository's root: check_includes.py FILE...
"""

import os
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

MOST_FILES = 40
ANYTHING = "**"

# An include is judged in the deepest folder that holds both files. For each such folder: what its
# parts may include of each other. A part is a folder, a file, or a pattern for the files that lie
# directly in it. The files of one folder may always include each other.
ARROWS = {
    ".": {
        "common": "proto",
        "server": "proto common",
        "scheduler": "proto common",
        "launcher": "proto common",
        "worker": "proto common",
        # A job with no daemons runs the socket-free cores in the worker.
        "worker/kvstore/cluster/local_cluster.cpp": "server/shard.h scheduler/local_scheduler.h",
        # The trainer hands such a job its report and its metrics, which the store does not link.
        "worker/train/main.cpp": "scheduler/telemetry/telemetry.h",
        "python": "common worker/device worker/kvstore",
        "bench": ANYTHING,
        "tests": ANYTHING,
    },
    "common": {
        "files": "base",
        "tensor": "base files",
        "table": "base tensor",
        "program": "base files",
        "protocol": "base tensor table program",
        "net": "base program protocol",
        "link": "base files tensor program protocol net",
        "run": "base files tensor table program protocol",
    },
    "launcher": {
        "hosts": "process",
        "agent": "process",
        "remote": "process hosts agent",
        "plan": "process hosts agent remote",
        "supervise": "process hosts agent remote plan",
        "nodes": "process hosts agent remote plan supervise",
        "commands": "process hosts agent remote plan supervise nodes",
        "doctor": "process hosts agent remote plan supervise",
        "main.cpp": ANYTHING,
    },
    "scheduler": {
        "checkpoint": "job",
        "export": "job checkpoint",
        "verdict": "job",
        "telemetry": "report",
        "record": "job verdict telemetry/telemetry.h",
        "*": ANYTHING,
    },
    "scheduler/checkpoint": {"*": "tables", "tables": "*.h"},
    "scheduler/job": {"grants": "effects.h", "*": "grants"},
    "server": {
        "collectives": "log_entry.h replication_log.h worker_table.h",
        "outer": "*.h",
        "tables": "rows *.h",
        "shard.h": "collectives outer tables",
        "snapshots.h": "tables",
        "chunk_task.cpp": "outer",
        "log_entry.cpp": "outer",
        "task_batch.cpp": "outer",
        "daemon": "*",
        "main.cpp": ANYTHING,
    },
    "worker": {
        "device": "*",
        "data": "*",
        "nn": "* device",
        "kvstore": "* device",
        "train": "* device data nn kvstore",
        "pack": "* data",
        "plan": "* device nn",
        "selftest": "* device nn kvstore train",
    },
    "worker/data": {
        "augment": "image",
        "formats": "image",
        "dataset": "image formats",
        "loader": "image augment formats dataset",
    },
    "worker/data/dataset": {"image_files": "*", "records": "*", "raw": "*", "*.cpp": ANYTHING},
    "worker/device": {"cpu": "*", "cuda": "*", "paced": "* cpu"},
    "worker/device/cuda": {
        "convolution": "* kernels libraries",
        "*": "kernels libraries",
    },
    "worker/kvstore": {
        "exchange": "whole_step.h",
        "staging": "*.h exchange",
        "cluster": "*.h exchange",
        "control": "*.h",
        "position": "terms.h reports.h accounts.h",
        "calls": "*.h staging cluster control",
        "local": "*.h exchange calls",
        "tables": "*.h exchange staging calls",
        "*.cpp": ANYTHING,
    },
    "worker/train": {
        "weights": "config",
        "input": "config",
        "model": "config input",
        "loop": "config weights input model",
        "*": ANYTHING,
    },
}

INCLUDE = re.compile(r'\s*#\s*include\s*(?P<quote>["<])(?P<header>[^">]+)')


def covers(part: str, path: Path) -> bool:
    return (
        part == ANYTHING
        or path.is_relative_to(part)
        or (len(path.parts) == 1 and fnmatchcase(path.name, part))
    )


def may_include(path: Path, header: Path) -> bool:
    folder = os.path.commonpath([path.parent, header.parent]) or "."
    if path.parent == header.parent or Path(folder).is_relative_to("tests"):
        return True
    return any(
        covers(target, header.relative_to(folder))
        for part, targets in ARROWS.get(folder, {}).items()
        if covers(part, path.relative_to(folder))
        for target in targets.split()
    )


def wrong_includes(path: Path) -> Iterator[str]:
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        match = INCLUDE.match(line)
        if not match:
            continue
        header = Path(os.path.normpath(match["header"]))
        if header.is_file() or header.parts[0] == "proto":
            if not may_include(path, header):
                yield f"{path}:{number}: no arrow in scripts/check_includes.py leads to {header}"
        elif match["quote"] == '"':
            yield f"{path}:{number}: write {header} from the root, or in <> if it is a library's"


def crowded(folders: set[Path]) -> Iterator[str]:
    for folder in sorted(folders):
        count = sum(entry.is_file() for entry in folder.iterdir())
        if count > MOST_FILES:
            yield f"{folder} has {count} files. Give it subfolders, of at most {MOST_FILES}"


def main() -> int:
    paths = [Path(name) for name in sys.argv[1:]]
    found = [problem for path in paths for problem in wrong_includes(path)]
    found += crowded({path.parent for path in paths})
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
