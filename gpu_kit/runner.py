"""Installs Paceline, runs the chosen parts one after another, and prints the table."""

import math
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_kit.context import CPU, GPU, Context
from gpu_kit.installation import InstallationError, install
from gpu_kit.logs import Logs
from gpu_kit.options import Options
from gpu_kit.parts import SETUP, Part
from gpu_kit.programs import cause_in, describe_status
from gpu_kit.rows import FAILED, NOT_RUN, RED, Row, parse_row, worst
from gpu_kit.supervisor import Supervisor
from gpu_kit.table import Result, overall, render, render_short

EXIT_RED = 1
EXIT_CANNOT_START = 2
EXIT_INCOMPLETE = 3
# With the time to end a part and print the table, this is under ten minutes.
GPU_RUN_SECONDS = 560
# How many times its limit a part may take without a GPU, where the host is often small.
CPU_SLOWDOWN = 4


class Interrupted(Exception):
    """Its argument is the signal's number."""


def interrupt_on_signals() -> None:
    """Parts then also start with the default actions, even if this process had SIGINT ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)

    def interrupt(number: int, _frame: object) -> None:
        for other in numbers:
            signal.signal(other, signal.SIG_IGN)
        raise Interrupted(number)

    for number in numbers:
        signal.signal(number, interrupt)


class Run:
    def __init__(self, options: Options, scratch: Path) -> None:
        self._start = time.monotonic()
        self._options = options
        self._scratch = scratch
        self._supervisor = Supervisor(
            install(scratch, options.wheel, options.programs, options.gpu)
        )
        self._logs = Logs(options.out)
        self._context = options.context
        self._context_file = scratch / "context.json"
        self._results = [Result(part) for part in (SETUP, *options.parts)]

    def run_parts(self) -> None:
        self._context.save(self._context_file)
        setup, *others = self._results
        self._run(setup)
        # The setup has added what it found. It does so even if some of that is bad.
        self._context = Context.load(self._context_file)
        for result in others:
            part = result.part
            if part.uses_package and self._context.package_problem:
                result.rows.append(Row(part.name, NOT_RUN, self._context.package_problem))
            elif self._seconds_left() < part.planned_seconds:
                self._postpone(result, "too little of the run's time was left")
            else:
                self._run(result)

    def postpone_the_rest(self, reason: str) -> None:
        for result in self._results:
            if not result.rows:
                self._postpone(result, reason)

    def report(self) -> int:
        """Prints the table, and returns the exit status."""
        status = worst(row for result in self._results for row in result.rows)
        on_gpu = self._context.device == GPU
        if status in RED:
            red = (result.part.stage for result in self._results if worst(result.rows) in RED)
            verdict, exit_status = f"RED: {', '.join(dict.fromkeys(red))}.", EXIT_RED
        elif status == NOT_RUN or not on_gpu:
            verdict = "INCOMPLETE: nothing that ran is red."
            exit_status = 0 if self._context.rehearse else EXIT_INCOMPLETE
        else:
            verdict, exit_status = "GREEN: every chosen part ran and passed.", 0
        lines = [
            verdict if on_gpu else f"{verdict} No GPU was used, so this proves nothing on one."
        ]
        if rest := [result.part.name for result in self._results[1:] if result.postponed]:
            lines.append(f"For the rest, run again with --only {','.join(rest)}")
        lines.append(f"It took {time.monotonic() - self._start:.0f} s. Logs: {self._logs.folder}")
        self._logs.write_summary("\n".join([render(self._results), "", *lines]))
        print("", render_short(self._results), "", *lines, sep="\n", flush=True)
        return exit_status

    def _seconds_left(self) -> float:
        limit = self._options.time_limit
        if limit is None and self._context.device == GPU:
            limit = GPU_RUN_SECONDS
        return self._start + limit - time.monotonic() if limit else math.inf

    def _limit_of(self, part: Part) -> int:
        if part == SETUP:
            return part.limit_seconds
        if self._options.part_limit:
            return self._options.part_limit
        return part.limit_seconds * (1 if self._context.device == GPU else CPU_SLOWDOWN)

    @staticmethod
    def _postpone(result: Result, reason: str) -> None:
        result.rows.append(Row(result.part.name, NOT_RUN, reason))
        result.postponed = True

    def _run(self, result: Result) -> None:
        part, device = result.part, self._context.device
        result.ran_on = CPU if part.uses_package and device != GPU else device
        folder = self._scratch / part.name
        folder.mkdir()
        print(f"Running {part.name}", flush=True)
        start = time.monotonic()
        try:
            self._supervise(result, folder)
        except Interrupted:
            self._postpone(result, "the run was interrupted")
            raise
        finally:
            result.seconds = time.monotonic() - start
            self._logs.shorten(part.stage)
        shutil.rmtree(folder, ignore_errors=True)
        print(f"  {overall(result.rows)}, {result.seconds:.0f} s", flush=True)
        # In case this process is killed.
        self._logs.write_summary(render(self._results))

    def _supervise(self, result: Result, folder: Path) -> None:
        part = result.part
        limit, left = self._limit_of(part), self._seconds_left()
        with self._logs.open(part.stage) as log:

            def take(line: str) -> None:
                print(line, file=log)
                if (row := parse_row(line)) is not None:
                    result.rows.append(row)

            print(f"==== {part.name}", file=log)
            start = log.tell()
            command = part.command(self._context, self._context_file)
            status = self._supervisor.run(command, folder, log, min(limit, left), take)

        if status is None and left < limit:
            self._postpone(result, "the run's time ended before this part did")
            return
        if status is None:
            ending = f"was stopped at its limit of {limit} s"
        elif status < 0 or (status > 0 and worst(result.rows) not in RED):
            ending = describe_status(status)
        elif not result.rows:
            ending = "reported nothing"
        else:
            return
        lines = self._logs.last_lines(part.stage, start)
        said = cause_in(
            [line for line in lines if not (line.startswith("Killing process") or parse_row(line))]
        )
        result.rows.append(
            Row(part.name, FAILED, f"it {ending}. Its last output: {said or 'none'}")
        )


def run_kit(options: Options) -> int:
    """Returns the exit status."""
    with tempfile.TemporaryDirectory(prefix="gpu-kit-", ignore_cleanup_errors=True) as scratch:
        try:
            run = Run(options, Path(scratch))
        except InstallationError as error:
            print(f"error: {error}", file=sys.stderr)
            return EXIT_CANNOT_START
        except OSError as error:
            print(f"error: cannot write {error.filename}: {error.strerror}.", file=sys.stderr)
            print("  --out chooses the logs' folder, and TMPDIR the scratch one.", file=sys.stderr)
            return EXIT_CANNOT_START
        interrupt_on_signals()
        try:
            run.run_parts()
            return run.report()
        except Interrupted as interruption:
            run.postpone_the_rest("the run was interrupted")
            run.report()
            return 128 + int(interruption.args[0])
