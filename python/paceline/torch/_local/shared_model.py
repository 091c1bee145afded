"""One model, of which each worker trains a copy by itself."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import nn

from paceline.kvstore import UsageError
from paceline.torch._backward import require_trainable
from paceline.torch._buffers import Buffers
from paceline.torch._job import Job
from paceline.torch._local.loads import LoadWatch
from paceline.torch._local.own_weights import OwnTensor
from paceline.torch._local.part import Part
from paceline.torch._local.swaps import SwapWatch
from paceline.torch._packet import is_plain

_STATISTICS = ("running_mean", "running_var")
_SUMS = "sums before a load"
_LOADED_WHILE_APART = (
    "load_state_dict() has changed this worker's weights while each worker trains its own copy, "
    "and with local steps the others cannot know of it.\n  Call optimizer.synchronize() on every "
    "worker after the load, which gives all worker 0's weights. Or, if the load was only for an "
    "evaluation, load the earlier weights again before the next step."
)


class SharedModel:
    """A parameter is shared from the first step in which it is trainable.

    Running statistics are averaged in each round. The other buffers are each worker's own, and
    become the first worker's when the model is settled.

    Making it is collective. So are its calls, in that all workers make them at the same step. With
    leased batches there is no such step, and only `settle` is, where the workers meet.
    """

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        parameters: Iterable[tuple[str, nn.Parameter]],
        shares_buffers: bool,
        momentum: float,
    ) -> None:
        assert job.local_steps is not None
        self.model = model
        self.is_apart = False  # the copies have had a step since they were last equal
        self._job = job
        self._momentum = momentum  # of the script's optimizer
        self._period = job.local_steps.period
        self._name = job.names.take("local-steps").replace(" (", "-").rstrip(")")
        self._parameters = {name: each for name, each in parameters if each.numel() > 0}
        self._parts: list[Part] = []
        self._shared: set[str] = set()
        self.steps = 0
        self._settled_at = 0  # steps
        self._is_restored = False  # to a state in which the copies differ, with no step since
        self._loads = LoadWatch()
        self._may_be_edited = True  # the script has had the settled weights in its hands
        # The names of the parameters that were trainable: after the latest settling, at any step
        # of this period, and at any of the one before.
        self._trained_at_start = self._trained_before = self._trainable()
        self._trained_now: set[str] = set()
        self._swaps = SwapWatch([each for each in self._parameters.values() if each.requires_grad])
        statistics = _statistics_of(model) if shares_buffers else []
        self._add_part([*self._tensors(self._trainable()), *statistics])
        is_several = job.members.are_several
        self._buffers = Buffers(job, model) if shares_buffers and is_several else None

    def holds(self, name: str) -> bool:
        """Whether the parameter of that name is shared."""
        return name in self._shared

    def note_load(self) -> None:
        """Just before it. Loaded weights must not be taken for progress. Not collective."""
        self._loads.before_load(self._shared_parameters())

    def before_step(self) -> None:
        """The weights have not been changed for this step yet."""
        self._swaps.before_step()
        if not self._job.leases:
            trainable, is_loaded = self._trainable(), self._is_loaded()
            # To ask whether the others have loaded too would hang if they have not.
            if is_loaded and self._job.members.are_several:
                raise UsageError(_LOADED_WHILE_APART)
            self._loads.forget()
            if self._may_be_edited or is_loaded:
                (is_edited,) = self._reduce([is_loaded or self._is_edited()])
                self._begin(trainable, is_edited)
            self._share(trainable)
            self._trained_now |= trainable
        self.note_change()

    def note_change(self) -> None:
        self.is_apart, self._is_restored, self._may_be_edited = True, False, False

    def note_update(self) -> None:
        """Training has made its last change for now. A tracked loop settles before any swap."""
        if self.is_apart and self._job.loop is None:
            self._swaps.after_update()

    def after_step(self, samples: int) -> None:
        self._swaps.forget()
        self.steps += 1
        for part in self._parts:
            part.after_step(samples)
        if self.steps % self._period == 0 and not self._job.leases:
            is_frozen = bool(self._trained_before - self._trained_now)
            self._trained_before, self._trained_now = self._trained_now, set()
            if is_frozen:
                self._synchronize()
                self._restart()

    def settle(self) -> None:
        """Leaves the shared weights on every worker. The script may then evaluate or save them."""
        with torch.inference_mode(False):
            if self._job.leases:
                self._settle_with_leases()
            elif not self.is_apart:
                return
            elif self._is_replaced_anywhere():
                self._restart()
            else:
                self._synchronize()
            if self._buffers is not None:
                self._buffers.share()
        self._swaps.forget()
        self._loads.forget()
        self.is_apart, self._may_be_edited = False, True

    def finish(self, together: bool) -> None:
        """For good. A worker that cannot meet the others takes what it last heard from them."""
        self.is_apart |= self._is_restored
        if together:
            self.settle()
        elif self.is_apart and not (self._is_loaded() or self._swaps.is_swapped()):
            for part in self._parts:
                part.take_shared()

    def welcome_joiners(self) -> None:
        if self._buffers is not None:
            self._buffers.start_afresh()

    def save(self) -> None:
        """Just before the store's checkpoint. With leased batches it has just been settled."""
        for number, part in enumerate(() if self._job.leases else self._parts):
            part.steps.save(f"{self._name}.{number}")

    def common_state(self) -> dict[str, Any]:
        return {
            "parts": [[part.keys, [each.name for each in part.tensors]] for part in self._parts],
            "steps": [self.steps, self._settled_at],
            "flags": [self.is_apart or self._is_restored, self._may_be_edited],
            "trained": [*map(sorted, (self._trained_at_start, self._trained_before))],
            "trained now": sorted(self._trained_now),
        }

    def own_state(self) -> dict[str, Any]:
        """`save` has the sum of a 16-bit tensor and its remainder, which does not tell the two."""
        tensors = () if self._job.leases else (t for part in self._parts for t in part.tensors)
        narrow = (each for each in tensors if each.remainder is not None)
        return {_SUMS: self._loads.sums} | {
            t.name: [t.find().detach(), t.remainder] for t in narrow
        }

    def restore(self, common: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        """From a checkpoint, or for a joiner from the others. The model has the first's weights."""
        for keys, names in common["parts"][len(self._parts) :]:
            for name in names:
                self._job.names.take(name)
            self._add_part(self._tensors(names), keys)
        self.steps, self._settled_at = common["steps"]
        was_apart, self._may_be_edited = common["flags"]
        self._trained_at_start, self._trained_before = map(set, common["trained"])
        self._trained_now = set(common["trained now"])
        self.is_apart, self._is_restored = self._job.store.joined_late, was_apart
        for number, part in enumerate(self._parts):
            if not self._job.leases and part.restore(f"{self._name}.{number}"):
                self._loads.sums = own[_SUMS]
                for each in (each for each in part.tensors if each.remainder is not None):
                    each.find().data.copy_(own[each.name][0])
                    each.remainder = own[each.name][1].clone()
            elif was_apart or self._job.leases:
                part.take_shared()

    def _settle_with_leases(self) -> None:
        """Some workers may have had no batch, or have come to a change of the script's before."""
        own = [self.is_apart, not self.is_apart and self._is_edited()]
        for name, parameter in self._parameters.items():
            own += [parameter.requires_grad, name in self._trained_at_start]
        is_apart, is_edited, *flags = self._reduce(own)
        trainable, self._trained_at_start = (
            set(compress(self._parameters, flags[first::2])) for first in (0, 1)
        )
        if is_apart:
            self._synchronize()
        self._begin(trainable, is_edited and not is_apart)
        self._share(trainable)

    def _begin(self, trainable: set[str], is_edited: bool) -> None:
        """From settled or loaded weights. The outer momentum would move on what is frozen now."""
        if is_edited or self._trained_at_start - trainable:
            self._restart()
            self._trained_before, self._trained_now = trainable, set()
        self._trained_at_start = trainable

    def _synchronize(self) -> None:
        if self.steps == self._settled_at and not self._job.leases:
            self.after_step(1)  # a second optimizer, or a pass that completes no step
        for part in self._parts:
            part.steps.synchronize()
        self._settled_at = self.steps

    def _restart(self) -> None:
        for part in self._parts:
            part.restart()
        self._settled_at = self.steps
        self._swaps.forget()

    def _is_replaced_anywhere(self) -> bool:
        """Such weights are no progress, and the script means to use them just as they are."""
        is_swapped = self._job.loop is None and self._swaps.is_swapped()
        return self._reduce([is_swapped or self._is_loaded()])[0]

    def _is_loaded(self) -> bool:
        return self._loads.has_changed(self._shared_parameters())

    def _shared_parameters(self) -> Iterator[nn.Parameter]:
        return (each for name, each in self._parameters.items() if name in self._shared)

    def _is_edited(self) -> bool:
        return any(part.is_edited() for part in self._parts)

    def _reduce(self, flags: list[bool]) -> list[bool]:
        return list(map(bool, self._job.members.reduce(self._name, flags, "max")))

    def _trainable(self) -> set[str]:
        return {name for name, each in self._parameters.items() if each.requires_grad}

    def _share(self, trainable: set[str]) -> None:
        if thawed := trainable - self._shared:
            self._add_part(self._tensors(thawed))
            self._trained_at_start = self._trained_at_start | thawed

    def _tensors(self, names: Iterable[str]) -> list[OwnTensor]:
        """In the model's order."""
        wanted = set(names)
        found = [(name, each) for name, each in self._parameters.items() if name in wanted]
        for name, parameter in found:
            require_trainable(name, parameter)
        return [
            OwnTensor(name, partial(self._parameters.__getitem__, name), False) for name, _ in found
        ]

    def _add_part(self, tensors: list[OwnTensor], keys: list[str] | None = None) -> None:
        if tensors:
            keys = keys or [self._job.names.take(each.name) for each in tensors]
            self._parts.append(Part(self._job, tensors, keys, self._momentum))
            self._shared.update(each.name for each in tensors)


def _statistics_of(model: nn.Module) -> list[OwnTensor]:
    return [
        OwnTensor(f"{path}.{name}".lstrip("."), partial(getattr, module, name), True)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in _STATISTICS and is_plain(buffer) and buffer.numel() > 0
        if buffer.dtype in (torch.float32, torch.bfloat16, torch.float16)
    ]
