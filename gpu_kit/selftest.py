"""Stage 1: runs `paceline-selftest`, and folds its many rows into a few."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpu_kit.context import Context
from gpu_kit.programs import Program, as_object
from gpu_kit.rows import FAILED, FALLBACK, NOT_RUN, OK, Row

Check = dict[str, Any]
NAMED_FALLBACKS = 3


class Selftest:
    """Iterate over it for its checks, as they end. `wrapper` is a command that runs it."""

    def __init__(
        self,
        context: Context,
        *flags: object,
        wrapper: Sequence[object] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        # A check that hangs leaves time for those after it.
        timeout = [] if wrapper or not context.full_size else ["--timeout", 60]
        words = ["paceline-selftest", "--json", *context.device_flags, *timeout, *flags]
        self.program = Program([*wrapper, *words], env)
        self.checks: list[Check] = []
        self._planned: int | None = None

    def __iter__(self) -> Iterator[Check]:
        for line in self.program:
            fields = as_object(line) or {}
            if "checks" in fields:
                self._planned = fields["checks"]
            elif "status" in fields:
                self.checks.append(fields)
                yield fields

    def problems(self) -> Iterator[Row]:
        """Runs it to its end, and gives a row for each failure and for the first fallbacks."""
        fallbacks = 0
        for check in self:
            name = f"{check['group']} {check['type']} {check['name']}"
            if check["status"] == "FAILED":
                yield Row(name, FAILED, check["detail"])
            elif check["status"] == "fallback" and (fallbacks := fallbacks + 1) <= NAMED_FALLBACKS:
                yield Row(name, FALLBACK, check["detail"])

    def total(self, name: str, note: str = "") -> Row:
        """Once it has ended."""
        counts = Counter(check["status"] for check in self.checks)
        detail = (
            f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['skipped']} skipped, "
            f"{counts['fallback']} fell back{note and '; '}{note}"
        )
        complete = len(self.checks) == self._planned
        if complete and counts["skipped"] == len(self.checks):
            return Row(name, NOT_RUN, self.checks[0]["detail"])
        if complete and counts["FAILED"]:
            return Row(name, FAILED, detail)
        if not complete or self.program.process.returncode != 0:
            return Row(name, FAILED, f"{self.program.failure()} ({detail})")
        return Row(name, FALLBACK if counts["fallback"] else OK, detail)


def small_rows(context: Context) -> Iterator[Row]:
    """The checks on small arrays, in every type."""
    training = "train" if context.full_size else "train:8 layers,train:repeats"
    selftest = Selftest(context, "--only", f"stream,layer,tuned,reduce,{training}")
    yield from selftest.problems()
    yield selftest.total("small arrays and short trainings")
    # Whether the library was found and called would be lost among the counts.
    for check in selftest.checks:
        if check["name"].startswith("NCCL") and check["status"] in ("ok", "skipped"):
            yield Row("NCCL", OK if check["status"] == "ok" else NOT_RUN, check["detail"])


def network_flags(context: Context, group: str, network: str) -> list[object]:
    # Without a GPU, only the layers whose input has ResNet-50's last or AlexNet's middle size.
    only = group if context.full_size else f"{group}:x7x7,{group}:x13x13"
    sizes = ["--network", network, "--batch-size", context.batch, "--dtype", context.dtype]
    return ["--only", only, *sizes]


def describe(context: Context, network: str) -> str:
    layers = "layers" if context.full_size else "smaller layers"
    return f"{network}'s {layers}, {context.dtype}, batch {context.batch}"


def real_rows(context: Context) -> Iterator[Row]:
    """Every distinct layer of the networks against the CPU, at the training batch."""
    for network in context.networks:
        selftest = Selftest(context, *network_flags(context, "real", network))
        yield from selftest.problems()
        yield selftest.total(describe(context, network))
