"""Runs clang-tidy on source files, many to a translation unit.

Most of its time goes into the libraries' headers, which a batch reads only once. A batch is its
files' text joined, since some checks skip included files. A file that fails in a batch is checked
again by itself, and that decides.

Usage, from the repository's root: tidy.py BUILD_DIR JOBS FILE...
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

LARGEST_BATCH = 48
# Many files define these, so each gets a name of its own in a batch.
ENTRY_POINTS = ("main", "LLVMFuzzerTestOneInput")
# These may be defined again. make_kernel has an overload for each operation.
REPEATABLE = {"namespace", "fs", "asio", "make_kernel", *ENTRY_POINTS}
# What a line without indentation defines, unless it is a member.
DEFINITION = re.compile(
    r"^(?:(?:struct|class|enum class|enum) (\w+)(?![\w:])|\w[^(={\n]*[ *&](\w+)(?:[({;]| =))",
    re.MULTILINE,
)
TYPE = re.compile(r"^(?:struct|class|enum class|using) (\w+) (?:final )?[{:=]", re.MULTILINE)
INCLUDE = re.compile(r'^#include "(.*)"', re.MULTILINE)
MACRO = re.compile(r"^#define (\w+)", re.MULTILINE)
# Such a file must have exactly its own flags, or be the first to include its headers.
DEPENDS_ON_MACROS = re.compile(r"^#ifdef |^#define .*^#include", re.MULTILINE | re.DOTALL)
# Such a file goes last, since the names would stay in sight.
OPENS_A_NAMESPACE = re.compile(r"^using namespace (?!std)", re.MULTILINE)
# The flags that bear on how code is parsed.
FLAG = re.compile(r"-(?:[DI]|isystem|std=|fopenmp)")


@cache
def read(path: Path) -> str:
    """Nothing for a header that is generated."""
    return path.read_text(encoding="utf-8") if path.exists() else ""


@cache
def names_in(path: Path) -> set[str]:
    return {kind or other for kind, other in DEFINITION.findall(read(path))} - REPEATABLE


def sole_names_in(header: Path) -> set[str]:
    """Those that no other header in a unit may have. Suites' helpers are no overloads."""
    types = set(TYPE.findall(read(header)))
    return types | names_in(header) if header.parts[0] == "tests" else types


def headers_of(path: Path) -> set[Path]:
    found: set[Path] = set()
    unread = [path]
    while unread:
        more = set(map(Path, INCLUDE.findall(read(unread.pop())))) - found
        found |= more
        unread += more
    return found


def disagree(ours: dict[str, str], theirs: dict[str, str]) -> bool:
    return any(ours[name] != theirs[name] for name in ours.keys() & theirs.keys())


class Source:
    def __init__(self, path: Path, command: str) -> None:
        self.path = path
        self.text = read(path)
        words = shlex.split(command.replace(" -isystem ", " -isystem"))
        self.flags = list(filter(FLAG.match, words))
        pairs = (flag[2:].partition("=") for flag in self.flags if flag.startswith("-D"))
        self._macros = {name: value for name, _, value in pairs}
        headers = sorted(headers_of(path))
        self._declared = {name for header in headers for name in names_in(header)}
        self._private = names_in(path) - self._declared
        self._homes = {name: str(header) for header in headers for name in sole_names_in(header)}

    def goes_with(self, other: "Source") -> bool:
        """Whether both mean the same in one unit. A wrong guess only costs time."""
        return (
            self.path.parts[0] == other.path.parts[0]
            and self._private.isdisjoint(other._private)
            and self._private.isdisjoint(other._declared)
            and self._declared.isdisjoint(other._private)
            and not disagree(self._homes, other._homes)
            and not disagree(self._macros, other._macros)
        )


def read_sources(build: Path, paths: list[Path]) -> list[Source]:
    entries = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in entries}
    return [Source(path, commands.get(path.resolve(), "")) for path in paths]


def make_batches(sources: list[Source]) -> list[list[Source]]:
    batches: list[list[Source]] = []
    alone: list[list[Source]] = []
    for source in sources:
        if not source.flags or DEPENDS_ON_MACROS.search(source.text):
            alone.append([source])
            continue
        for batch in batches:
            if len(batch) < LARGEST_BATCH and all(map(source.goes_with, batch)):
                batch.append(source)
                break
        else:
            batches.append([source])
    for batch in batches:
        batch.sort(key=lambda source: bool(OPENS_A_NAMESPACE.search(source.text)))
    return sorted(batches + alone, key=len, reverse=True)


def join(batch: list[Source]) -> tuple[str, list[int]]:
    """The batch's text, and the line at which each file's part starts."""
    text, starts = "", []
    for index, source in enumerate(batch):
        starts.append(text.count("\n") + 1)
        # An #undef also makes readability-duplicate-include forget the earlier files' includes.
        text += "".join(f"#define {name} {name}_{index}\n" for name in ENTRY_POINTS)
        text += source.text + "\n"
        text += "".join(f"#undef {name}\n" for name in (*ENTRY_POINTS, *MACRO.findall(source.text)))
    return text, starts


def clang_tidy(*arguments: str) -> str:
    """What it found, or nothing."""
    command = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "--extra-arg=-w", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        return ""
    return f"{result.stdout}{result.stderr}clang-tidy ended with status {result.returncode}\n"


def findings(build: Path, batch: list[Source]) -> str:
    if not batch:
        return ""
    if len(batch) == 1:
        output = clang_tidy("-p", str(build), str(batch[0].path))
        return output and f"{batch[0].path}:\n{output}"

    text, starts = join(batch)
    flags = dict.fromkeys(flag for source in batch for flag in source.flags)
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder, "batch.cpp")
        unit.write_text(text, encoding="utf-8")
        output = clang_tidy(str(unit), "--", *flags)
    if not output:
        return ""

    # A batch that does not compile may not have been checked to its end.
    unfinished = "[clang-diagnostic-error]" in output or ": error: " not in output
    lines = re.findall(rf"^{re.escape(str(unit))}:(\d+):\d+: error: ", output, re.MULTILINE)
    named = {bisect_right(starts, int(line)) - 1 for line in lines}
    parts = [[batch[index]] for index in sorted(named)]
    rest = [source for index, source in enumerate(batch) if index not in named]
    if not named and not unfinished:
        return output  # All findings are in headers.
    if not named:
        parts = [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    elif unfinished or len(lines) < output.count(": error: "):
        parts.append(rest)
    report = "".join(findings(build, part) for part in parts)
    if not report:
        cause = next((line for line in output.splitlines() if "error: " in line), output)
        print(f"note: the batch of {batch[0].path} passed only in parts, which is slower: {cause}")
    return report


def main() -> int:
    # Huge pages save clang-tidy about a twentieth of its time.
    os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    build = Path(sys.argv[1])
    batches = make_batches(read_sources(build, [Path(name) for name in sys.argv[3:]]))
    with ThreadPoolExecutor(int(sys.argv[2])) as pool:
        report = "".join(pool.map(partial(findings, build), batches))
    print(report, end="")
    return 1 if report else 0


if __name__ == "__main__":
    sys.exit(main())
