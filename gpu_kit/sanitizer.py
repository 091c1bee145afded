"""Stage 1: the selftest under compute-sanitizer, which finds bad accesses and races on a GPU."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_kit.context import GPU, Context
from gpu_kit.rows import FAILED, NOT_RUN, Row
from gpu_kit.selftest import Selftest

MARK = "========="
SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+) (error|hazard)")


@dataclass(frozen=True)
class Tool:
    name: str
    flags: tuple[str, ...]
    # They choose their methods by shape. To time every method under a tool would take too long.
    checks: str


MEMCHECK = Tool(
    "memcheck",
    # Libraries probe with calls that fail, and Paceline checks the status of its own. The padding
    # keeps a step past the end of one array from landing in the next.
    ("--report-api-errors", "no", "--padding", "256"),
    "stream:,layer:,reduce:summed,train:repeats",
)
# Of our kernels, only the sums by channel use shared memory. Batch norm has them and no library's.
RACECHECK = Tool("racecheck", (), "layer:batch norm")


def find_sanitizer() -> str | None:
    roots = filter(None, [os.environ.get("CUDA_HOME"), "/usr/local/cuda"])
    folders = [*os.get_exec_path(), *(f"{root}/bin" for root in roots)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def check(context: Context, sanitizer: str, tool: Tool, dtype: str) -> Iterator[Row]:
    name = f"under compute-sanitizer's {tool.name}, {dtype}"
    selftest = Selftest(
        context,
        *("--one-process", "--dtype", dtype, "--only", tool.checks),
        wrapper=[sanitizer, "--tool", tool.name, *tool.flags, "--print-limit", 20],
        # Without a policy, the program would set one and execute itself again.
        env={**os.environ, "OMP_WAIT_POLICY": "passive"},
    )
    failures = [row for row in selftest.problems() if row.status == FAILED]
    report = [line.strip("= ") for line in selftest.program.lines if line.startswith(MARK)]
    report = [line for line in report if line not in ("", "COMPUTE-SANITIZER")]
    summary = SUMMARY.search("\n".join(report))
    if any("Device not supported" in line for line in report):
        yield Row(name, NOT_RUN, "compute-sanitizer does not support this host's GPU or runtime")
        return
    yield from failures
    if summary is None:
        yield Row(
            name, FAILED, f"no summary: {'; '.join(report[:4]) or selftest.program.failure()}"
        )
    elif int(summary[1]) > 0:
        yield Row(name, FAILED, f"{summary[1]} {summary[2]}s. The first: {'; '.join(report[:4])}")
    else:
        yield selftest.total(name, "it found nothing")


def rows(context: Context) -> Iterator[Row]:
    name, sanitizer = "under compute-sanitizer", find_sanitizer()
    if context.device != GPU:
        yield Row(name, NOT_RUN, "it needs a GPU")
    elif sanitizer is None:
        yield Row(name, NOT_RUN, "it is not on PATH or in CUDA_HOME. The CUDA toolkit has it.")
    else:
        runs = [(MEMCHECK, context.dtype), (RACECHECK, context.dtype), (MEMCHECK, "float32")]
        for tool, dtype in dict.fromkeys(runs):
            yield from check(context, sanitizer, tool, dtype)
