"""Replaces each worker's gradients by their mean, while backward runs."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, SupportsFloat

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from paceline.kvstore import KeyInit, KVStore, Optimizer, PushPull, Ticket, UsageError
from paceline.torch._backward import BackwardSum, after_backward, dense_gradient, on_gradient
from paceline.torch._keys import KeyNames, Sum
from paceline.torch._layout import Layout
from paceline.torch._readback import Readback
from paceline.torch._waiting import wait


class _Gradient:
    """One parameter's gradient on its way to the servers and back."""

    def __init__(self, store: KVStore, name: str, parameter: nn.Parameter) -> None:
        self.name = name
        self.parameter = parameter
        self.key: str | None = None  # a frozen parameter needs none
        self.ticket: Ticket | None = None
        self._store = store
        self._layout = Layout(parameter)
        self._memory: NDArray[np.float32] | None = None  # the store's, for float32 on a CPU
        self._lent: weakref.ref[object] | None = None  # a view of that, which `.grad` was made from
        self._copy: weakref.ref[torch.Tensor] | None = None  # a `.grad` that was allocated here
        self._noted: tuple[weakref.ref[torch.Tensor], int, int] | None = None

    def declare(self, names: KeyNames) -> KeyInit:
        self.key = names.take(f"{self.name}.grad")
        if not self._suits_shared_memory():
            zeros = np.zeros(self._layout.count, np.float32)
            return self._layout.declare(self.key, torch.from_numpy(zeros))
        self._memory = self._store.allocate(self._layout.count)
        return self._layout.declare(self.key, torch.from_numpy(self._memory))

    def send(self, rule: Optimizer, priority: int) -> None:
        """Once the ticket is done, `.grad` is the mean. Without one, this worker adds nothing."""
        assert self.key is not None
        own = dense_gradient(self.name, self.parameter)
        flat = self._place(own)
        pushed, weight = (None, 0.0) if own is None else (flat, 1.0)
        self.ticket = self._store.exchange(
            PushPull(self.key, pushed, flat, priority, weight, optimizer=rule)
        )

    def receive(self) -> None:
        assert self.ticket is not None
        parameter = self.parameter
        wait(self.ticket, parameter.device)
        self.ticket = None
        # The model may have got another memory format, and fused optimizers ignore strides.
        if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)

    def note(self) -> None:
        own = self.parameter.grad
        self._noted = None if own is None else (weakref.ref(own), own._version, own.data_ptr())

    def is_as_noted(self) -> bool:
        own = self.parameter.grad
        if own is None or self._noted is None:
            return own is None and self._noted is None
        return self._noted[1:] == (own._version, own.data_ptr()) and self._noted[0]() is own

    def _suits_shared_memory(self) -> bool:
        return bool(self.parameter.is_cpu and self.parameter.dtype == torch.float32)

    def _place(self, own: torch.Tensor | None) -> torch.Tensor:
        """Makes `.grad` a view of the flat tensor that it returns, with the values of `own`.

        The mean never lands in a tensor that autograd has made: that may share its memory with
        another parameter's gradient, or with one that backward has yet to read.
        """
        parameter, layout, memory = self.parameter, self._layout, self._memory
        if own is not None and memory is not None and own.data_ptr() == memory.ctypes.data:
            return torch.from_numpy(memory)
        if own is not None and own is _alive(self._copy) and layout.matches(own):
            return layout.flat(own)
        # A script may still hold the last step's gradient, which must keep its values.
        if memory is not None and self._suits_shared_memory() and _alive(self._lent) is None:
            loan = memory.view()  # lives as long as any tensor that is made from it
            self._lent = weakref.ref(loan)
            flat, placed = torch.from_numpy(memory), layout.shaped(torch.from_numpy(loan))
        else:
            flat = (parameter if own is None else own).new_empty(layout.count)
            placed = layout.shaped(flat)
            self._copy = weakref.ref(placed)
        if own is not None:
            placed.copy_(own)
        parameter.grad = placed
        return flat


def _alive(reference: "weakref.ref[Any] | None") -> object:
    return None if reference is None else reference()


class Averaging:
    """When `backward()` returns, every `.grad` of a model is the mean over the workers.

    A worker that has no gradient for a parameter counts as zero. If none has, `.grad` stays None.
    """

    def __init__(
        self, store: KVStore, names: KeyNames, parameters: Iterable[tuple[str, nn.Parameter]]
    ) -> None:
        self.paused = False  # gradients only accumulate
        self._store = store
        self._names = names
        # Values too large for a 16-bit wire become infinite, for GradScaler to find.
        self._rule = Optimizer("assign", rescale=1 / store.num_workers, skips_overflow=True)
        self._gradients = [
            _Gradient(store, name, parameter)
            for name, parameter in parameters
            if parameter.is_floating_point() and parameter.numel() > 0
        ]
        self._declare([each for each in self._gradients if each.parameter.requires_grad])
        self._totals = BackwardSum(store, names.take("parameters in use"), len(self._gradients) + 1)
        self._losses = Sum(store, names.take("loss of a closure"), 3)
        self._in_backward = False
        self._sent = 0
        self._averaged = False  # since the last step, and with nothing added since
        self._others_are_in_step = False
        self._stepped: set[int] = set()  # the ids of the optimizers that have used these means
        self._hooks = [
            on_gradient(each.parameter, functools.partial(self._take, each))
            for each in self._gradients
        ]

    @torch.compiler.disable
    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Averages what backward has not: it ran under `no_sync`, or not on this worker."""
        if not self._averaged:
            follows_another = bool(self._stepped) and id(optimizer) not in self._stepped
            self._finish(in_step=True, only_changed=follows_another)
        elif self._others_are_in_step and not all(each.is_as_noted() for each in self._gradients):
            raise UsageError(
                "this worker changed its gradients after backward(), as clipping does, but another "
                "went to step() without a backward(), so their updates would differ.\n"
                "  Call backward() on every worker in every step, if need be on 0 * loss."
            )
        self._totals.end_step()

    @torch.compiler.disable
    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._averaged = False
        self._stepped.add(id(optimizer))
        self._note_gradients()

    @torch.compiler.disable
    def mean_loss(self, own: SupportsFloat) -> float:
        """Collective. The same number on every worker."""
        loss = float(Readback(own) if isinstance(own, torch.Tensor) else own)
        if abs(loss) <= torch.finfo(torch.float32).max:
            parts = [loss / self._store.num_workers, 0.0, 0.0]
        else:
            parts = [0.0, float(loss > 0), float(not loss > 0)]
        mean, infinite, undefined = self._losses.of(parts, self._device())
        return torch.nan if undefined else torch.inf if infinite else mean

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _device(self) -> torch.device:
        return self._gradients[0].parameter.device if self._gradients else torch.device("cpu")

    def _declare(self, gradients: list[_Gradient]) -> None:
        if gradients:
            self._store.init_keys([each.declare(self._names) for each in gradients])

    def _take(self, gradient: _Gradient) -> None:
        self._averaged = False
        if self.paused:
            return
        if gradient.ticket is not None:
            raise UsageError(
                f"'{gradient.name}' got a second gradient while its first was being exchanged.\n"
                "  If it is shared between checkpointed segments, pass use_reentrant=False. "
                "After a backward() that has raised, training cannot go on."
            )
        if not self._in_backward:
            self._in_backward = True
            after_backward(self._finish)
        if gradient.key is not None:
            self._send(gradient)

    def _send(self, gradient: _Gradient) -> None:
        # Oldest first, since the update needs them all. Workers then agree on what comes next.
        self._sent += 1
        gradient.send(self._rule, priority=-self._sent)

    def _finish(self, in_step: bool = False, only_changed: bool = False) -> None:
        mine = [
            float(each.parameter.grad is not None and not (only_changed and each.is_as_noted()))
            for each in self._gradients
        ]
        *users, workers_in_step = self._totals.of([*mine, float(in_step)], self._device())
        used = [each for each, count in zip(self._gradients, users, strict=True) if count > 0]
        self._declare([each for each in used if each.key is None])
        for each in used:
            if each.ticket is None:
                self._send(each)
        for each in used:
            each.receive()
        if not only_changed:
            self._stepped.clear()
        self._in_backward, self._sent, self._averaged = False, 0, True
        self._others_are_in_step = workers_in_step > 0 and not in_step
        if self._others_are_in_step:
            self._note_gradients()

    def _note_gradients(self) -> None:
        for each in self._gradients:
            each.note()
