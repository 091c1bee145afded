"""The calls of a store that feed the job's log, summary, verdict and report."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from paceline import _native
from paceline._requests import Wait

Item = TypeVar("Item")


class Reports:
    """Every worker makes the same reports, but in async mode only the steps that it took.

    `metrics` are sums over this worker's samples. The summary takes "accuracy" and "cross-entropy".
    """

    _store: _native.Store
    wire_dtype: str
    _unused_option: str  # one that only a program with local steps honours

    def describe(
        self,
        settings: Mapping[str, object] | None = None,
        *,
        local_settings: Mapping[str, object] | None = None,
        warnings: Sequence[str] = (),
        total_steps: int = 0,
        log_every: int = 20,
        model_json: str = "",
        phrases: Mapping[str, str] | None = None,
        lazy_keys: bool = False,
        local_steps: int = 0,
    ) -> None:
        """Collective. Fails the job if the workers' `settings` differ; `local_settings` may.

        `phrases` are this program's words in the verdict's advice, by the names that
        `RunDescription` lists in C++. With `lazy_keys`, a joiner may enter before it has made the
        job's inits. It makes them alone afterwards, before any new one. `local_steps` is their
        period, where `paceline.torch` takes such steps.
        """
        if local_steps > 0:
            self._unused_option = ""
        self._require_plain_steps()
        listed = [
            (name, str(value), local)
            for local, group in ((False, settings), (True, local_settings))
            for name, value in (group or {}).items()
        ]
        self._store.describe(
            listed,
            warnings,
            total_steps,
            log_every,
            model_json,
            dict(phrases or {}),
            lazy_keys,
            local_steps,
            self.wire_dtype,
        )

    def _require_plain_steps(self) -> None:
        if self._unused_option:
            raise _native.UsageError(
                f"{self._unused_option} is for local steps, and this script trains without them."
                "\n  They need DistributedOptimizer or DDP, and --local-steps or local_steps=."
            )

    def report_step(
        self,
        step: int,
        *,
        samples: int,
        seconds: float,
        epoch: int = 0,
        learning_rate: float = 0.0,
        metrics: Mapping[str, float] | None = None,
        ended: float | None = None,
    ) -> None:
        """Steps count from 0. `seconds` have passed since the one before ended, without validation.

        `ended` is a `time.monotonic()`, for a step that is reported some time after its end.
        """
        self._store.report_step(step, epoch, samples, seconds, learning_rate, _sums(metrics), ended)

    def report_epoch(self, epoch: int, *, seconds: float, idle: float = 0.0) -> None:
        """`idle` is the part of `seconds` after this worker's last step."""
        self._store.report_epoch(epoch, seconds, idle)

    def report_validation(self, epoch: int, *, samples: int, metrics: Mapping[str, float]) -> None:
        self._store.report_validation(epoch, samples, _sums(metrics))

    def warn(self, text: str) -> None:
        """Puts a warning in the job's log. Workers need not make the same ones."""
        self._store.warn(text)

    def add_wait(self, cause: Wait, since: float) -> None:
        """Enters a wait from `since`, a `time.monotonic()`, until now.

        The store enters its own waits. The rest of a step counts as computing.
        """
        self._store.add_wait(cause, since)

    @contextmanager
    def waiting(self, cause: Wait) -> Iterator[None]:
        """Enters the time in a `with` block as a wait."""
        since = time.monotonic()
        yield
        self.add_wait(cause, since)

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        """Yields a loader's batches, and enters the waits for them as waits for input."""
        since = time.monotonic()
        for batch in batches:
            self.add_wait("input", since)
            yield batch
            since = time.monotonic()


def _sums(metrics: Mapping[str, float] | None) -> list[tuple[str, float]]:
    return [(name, float(total)) for name, total in (metrics or {}).items()]
