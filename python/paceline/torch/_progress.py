"""Tells the scheduler of a script's steps, for the log, the summary and the verdict."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, SupportsFloat

import torch
from torch import nn

from paceline.kvstore import KVStore, UsageError
from paceline.torch import _collective_waits
from paceline.torch._forwards import forwards
from paceline.torch._private import uncompiled
from paceline.torch._readback import Readback
from paceline.torch.host_input import size_of_batch, watch_input

LOG_EVERY = 20  # steps
# A report wakes four threads, which a short step would feel. So after the first, they go in bursts.
_PROMPT_STEPS = 50
_BURST_SECONDS = 0.5


@dataclass
class _Step:
    began: float
    ended: float = 0.0
    learning_rate: SupportsFloat = 0.0
    # Four counts of its samples, the most trusted first.
    stated: int = 0
    assigned: int | None = None  # by a tracked loader
    loaded: int = 0
    forwarded: int = 0
    ahead: int = 0  # loaded for it during the step before
    leases: list[int] = field(default_factory=list)  # async: the numbers of its batches
    # Tensors are read a step later, when their device has the next step's work to go on with.
    metrics: defaultdict[str, list[SupportsFloat]] = field(
        default_factory=lambda: defaultdict(list)
    )


class Progress:
    """A step lasts from one `step()` to the next, less any evaluation between them."""

    def __init__(self, store: KVStore) -> None:
        self._model: nn.Module | None = None  # whose batches count
        # By the id of a model: the module that takes its batches. A ModuleList is never called.
        self._entries: dict[int, nn.Module] = {}
        self._store = store
        self._input = watch_input(store)
        self._stop_listening = _collective_waits.listen(self._note_collective)
        self._epoch_began = time.monotonic()
        self._step = _Step(self._epoch_began)
        self._unreported: list[_Step] = []  # a script may still record the loss of the last
        self._under_way = False  # the step has had a forward or a backward pass
        self._evaluating = False
        self._evaluated = 0  # samples, since the last training pass or the end of an epoch
        self._steps = 0
        self.epoch = 0
        self._first_of_epoch = 0
        self._has_leases = False
        self.is_prompt = False  # a loss or a lease depends on each report

    @property
    def steps(self) -> int:
        """That this worker has ended, and those before it was resumed or joined."""
        return self._steps + len(self._unreported)

    @property
    def holds_a_batch(self) -> bool:
        """Right after a step: whether one more has been loaded than the model has seen."""
        return self._step.ahead > 0

    def go_on_from(self, step: int) -> None:
        self._steps = self._first_of_epoch = step

    def start_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._epoch_began = self._step.began = time.monotonic()

    def add_batch(self, samples: int, lease: int | None) -> None:
        self._step.assigned = (self._step.assigned or 0) + samples
        if lease is not None:
            self._step.leases.append(lease)
            self._has_leases = True

    def forget_loaded(self) -> None:
        """Whatever the script has loaded so far is for no step."""
        self._input.take_samples()
        self._step.loaded = self._step.ahead = 0

    def forget_batches(self) -> None:
        """The script has only looked at them."""
        self._step.assigned, self._step.leases = None, []

    def release_batches(self) -> None:
        """Async. Reports those whose gradients await a later step, or the epoch could not end."""
        if self._step.leases:
            self.flush()
            self._step.ended = time.monotonic()
            step, self._step = self._step, _Step(self._step.ended)
            self._report(step)

    def watch_device(self, device: torch.device) -> None:
        """The one that computes on the batches."""
        self._input.device = device

    def follow(self, model: nn.Module) -> None:
        """Notes this model's forward passes from now on."""
        if self._model is None:
            forwards.listen(self._before_forward)
        self._model = model
        if (first := next(model.parameters(), None)) is not None:
            self.watch_device(first.device)

    def note_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            if self._evaluating:
                self._step.began = time.monotonic()
            self._under_way, self._evaluating, self._evaluated = True, False, 0
            if arguments:
                self._step.forwarded += size_of_batch(arguments)
        elif not module.training:
            self._evaluated += size_of_batch(arguments)
            self.note_evaluation()

    def note_evaluation(self) -> None:
        if not self._under_way:
            self._evaluating = True
            self._input.take_samples()

    def weight_of_step(self) -> int:
        """Of the one under way, against other workers' steps: its samples, where they are known."""
        step = self._step
        return max(step.forwarded, 1) if step.assigned is None else step.assigned

    def record(self, samples: int, metrics: Mapping[str, SupportsFloat]) -> None:
        self._step.loaded += self._input.take_samples()
        begun = self._under_way or self._step.loaded > 0
        step = self._step if begun or not self._unreported else self._unreported[-1]
        step.stated += samples
        for name, value in metrics.items():
            step.metrics[name].append(_number(name, value))

    def end_step(self, learning_rate: SupportsFloat | None, samples: int = 0) -> None:
        if self._is_time_to_report():
            self.flush()
        step = self._step
        self._unreported.append(step)
        step.stated += samples
        step.loaded += step.ahead + self._input.take_samples()
        step.learning_rate = 0.0 if learning_rate is None else _number("lr", learning_rate)
        step.ended = time.monotonic()
        self._step = _Step(step.ended)
        # Accelerate's loader runs one batch ahead.
        if step.forwarded > 0 and step.loaded == step.forwarded + self._input.last_batch:
            step.loaded, self._step.ahead = step.forwarded, self._input.last_batch
        self._under_way = self._evaluating = False

    def end_epoch(self, samples: int | None, validation: Mapping[str, SupportsFloat]) -> None:
        if samples is None and validation and self._evaluated == 0:
            raise UsageError(
                f"end_epoch() cannot tell over how many samples '{next(iter(validation))}' is a "
                "mean.\n  Pass their number first, or 0 on a worker that has validated none."
            )
        samples = self._evaluated if samples is None else samples
        validation = validation if samples > 0 else {}
        sums = {name: float(_number(name, mean)) * samples for name, mean in validation.items()}
        trained_until = self._step.began
        self.flush()
        self._store.report_epoch(self.epoch, seconds=max(trained_until - self._epoch_began, 0))
        # The scheduler waits for all workers' reports, also if one has validated alone.
        self._store.report_validation(self.epoch, samples=samples * bool(sums), metrics=sums)
        self._input.take_samples()
        self.epoch += 1
        self._first_of_epoch = self._steps
        self._epoch_began = self._step.began = time.monotonic()
        self._evaluating, self._evaluated = False, 0

    def flush(self) -> None:
        steps, self._unreported = self._unreported, []
        for step in steps:
            self._report(step)
            self._steps += 1

    def close(self) -> None:
        self._stop_listening()
        if self._model is not None:
            forwards.forget(self._before_forward)
        self.flush()

    def _note_collective(self, began: float) -> None:
        """A GPU may still have had work, and waits for NCCL where the script does not."""
        if self._input.device.type == "cpu":
            self._store.add_wait("peers", began)

    def _is_time_to_report(self) -> bool:
        if self.is_prompt or not self._unreported or self._steps < _PROMPT_STEPS:
            return True
        # The log takes its speeds from the times at which the steps that end its lines come.
        batch = self._steps + len(self._unreported) - 1 - self._first_of_epoch
        waited = self._step.began - self._unreported[0].began
        return batch % LOG_EVERY == 0 or waited > _BURST_SECONDS

    def _report(self, step: _Step) -> None:
        """Each leased batch is a step of the job's."""
        counted = step.loaded or step.forwarded if step.assigned is None else step.assigned
        total = step.stated or counted
        means = {name: sum(map(float, each)) / len(each) for name, each in step.metrics.items()}
        # Beside leases, a step without one has no number.
        numbers = step.leases if self._has_leases else [self._steps]
        for turn, number in enumerate(numbers):
            samples = (total + turn) // len(numbers)
            self._store.report_step(
                number,
                samples=samples,
                seconds=(step.ended - step.began) / len(numbers),
                epoch=self.epoch,
                learning_rate=float(step.learning_rate),
                metrics={name: samples * mean for name, mean in means.items()},
                ended=step.ended,
            )

    def _before_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """A model's batches go to itself, or else to its first part that had a training pass."""
        model = self._model
        assert model is not None
        entry = self._entries.get(id(model))
        if module is not entry:
            whole = module is model or uncompiled(module) is model
            first = entry is None and torch.is_grad_enabled()
            if not (whole or (first and any(module is part for part in model.modules()))):
                return
            self._entries[id(model)] = module
        self.note_forward(module, arguments)


def _number(name: str, value: SupportsFloat) -> SupportsFloat:
    if not isinstance(value, torch.Tensor):
        return float(value)
    if value.numel() != 1:
        raise ValueError(f"'{name}' must be one number, and has the shape {tuple(value.shape)}")
    return Readback(value)
