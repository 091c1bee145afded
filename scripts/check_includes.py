"""Checks that #include lines keep to the dependencies allowed between folders.

Usage, from the repository's root: check_includes.py FILE...
"""

import os
import re
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

SHARED = ("proto/*", "common/*")
# Runs without daemons use the socket-free cores of the server and the scheduler.
WORKER = (*SHARED, "server/shard.h", "scheduler/*", "!scheduler/daemon.h")

# What each folder may include besides itself. A pattern that starts with "!" takes back.
ALLOWED = {
    "proto": (),
    "common": SHARED,
    "server": SHARED,
    "scheduler": SHARED,
    "launcher": SHARED,
    "worker/device": SHARED,
    "worker/data": SHARED,
    "worker/nn": (*SHARED, "worker/device/*"),
    "worker/kvstore": (*WORKER, "worker/device/*"),
    "worker/plan": (*SHARED, "worker/device/*", "worker/nn/*"),
    "worker/train": (*WORKER, "worker/*"),
    "python": (*SHARED, "worker/device/*", "worker/kvstore/*"),
    "examples": (),
    "tests": ("*",),
    "bench": ("*",),
}
TOP_FOLDERS = {folder.split("/")[0] for folder in ALLOWED}

INCLUDE = re.compile(r'\s*#\s*include\s*(?P<quote>["<])(?P<header>[^">]+)')


def may_include(folder: str, header: str) -> bool:
    patterns = (f"{folder}/*", *ALLOWED[folder])
    return any(fnmatchcase(header, pattern) for pattern in patterns) and not any(
        fnmatchcase(f"!{header}", pattern) for pattern in patterns if pattern.startswith("!")
    )


def problems(path: Path) -> Iterator[str]:
    folder = next((name for name in ALLOWED if path.is_relative_to(name)), None)
    if folder is None:
        yield f"{path}: its folder has no rule in scripts/check_includes.py"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        match = INCLUDE.match(line)
        if not match:
            continue
        header = os.path.normpath(match["header"])
        if header.split("/")[0] in TOP_FOLDERS:
            if not may_include(folder, header):
                yield f"{path}:{number}: {folder} may not include {header}"
        elif match["quote"] == '"':
            yield f"{path}:{number}: write {header} from the root, or in <> if it is a library's"


def main() -> int:
    found = [problem for name in sys.argv[1:] for problem in problems(Path(name))]
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
