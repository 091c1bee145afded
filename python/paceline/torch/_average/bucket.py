"""Gradients that are averaged together."""

import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import nn

from paceline.torch._backward import dense_gradient
from paceline.torch._host_group import HostGroup, find_host_group
from paceline.torch._job import Job
from paceline.torch._layout import Layout
from paceline.torch._mean import Mean
from paceline.torch._private import copy_many
from paceline.torch._scalers import a_scaler_is_in_use
from paceline.torch._sparse.rows import has_rows
from paceline.torch._streams import Producers

_ALIGNMENT = 8  # elements, so that a GPU's kernels can read each gradient in vectors


class Bucket:
    """Parameters of one type and device, whose `.grad` become views of one flat tensor.

    The mean never lands in a tensor that autograd has made: that may share its memory with another
    parameter's gradient, or with one that backward has yet to read.
    """

    def __init__(
        self, job: Job, parameters: Sequence[tuple[str, nn.Parameter]], keys: Sequence[str]
    ) -> None:
        """Collective, unless the job has the `keys` already. There is one for each parameter."""
        self.keys = keys
        self.parameters = parameters
        self.awaited = len(parameters)  # gradients that this pass has yet to yield
        self.under_way = False
        first = parameters[0][1]
        self._dtype, self._device = first.dtype, first.device
        self._forms = self._find_forms()
        self._layouts = [Layout(parameter) for _, parameter in parameters]
        sizes = [-(-layout.count // _ALIGNMENT) * _ALIGNMENT for layout in self._layouts]
        *self._offsets, self._count = itertools.accumulate(sizes, initial=0)
        counts = dict(zip(keys, sizes, strict=True))
        # In a group a GPU waits for its neighbours on its stream, so all would seem equally slow.
        host = HostGroup() if job.balances else find_host_group(job.store, first.device)
        self.reduces_on_host = host.group is not None  # with torch.distributed
        self._mean = Mean(job.store, counts, first.dtype, first.device, host, job.keys.init)
        self._shared = self._mean.allocate() if self._mean.allocates_shared_memory else None
        self._loan: weakref.ref[object] | None = None  # lives as long as any view of that
        self._flat: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._producers = Producers()

    def is_outdated(self) -> bool:
        """Whether a parameter has been converted, moved or resized."""
        return self._find_forms() != self._forms

    def note_gradient(self, parameter: nn.Parameter) -> None:
        self.awaited -= 1
        self._producers.add_current(parameter)

    def start(self, priority: int) -> None:
        """Collective. A parameter without a gradient counts as zero. So do a gradient's rows."""
        gradients = [
            None if has_rows(parameter.grad) else dense_gradient(name, parameter)
            for name, parameter in self.parameters
        ]
        self._producers.join(gradients)
        if not self._holds(gradients):
            self._gather(gradients)
        assert self._flat is not None
        self._mean.start(
            self._flat, self._flat, priority=priority, loss_is_scaled=a_scaler_is_in_use()
        )
        self.under_way = True

    def finish(self, used: set[int]) -> None:
        """Collective. `used` has the ids of the parameters with a dense gradient on any worker."""
        self._mean.wait()
        self.under_way = False
        for (_, parameter), view in zip(self.parameters, self._views, strict=True):
            if id(parameter) not in used and (parameter.grad is None or has_rows(parameter.grad)):
                continue
            # The model may have got another memory format, and fused optimizers ignore strides.
            fits = view.stride() == parameter.stride()
            parameter.grad = view if fits else torch.empty_like(parameter).copy_(view)

    def _find_forms(self) -> list[object]:
        return [(each.dtype, each.device, each.shape) for _, each in self.parameters]

    def _holds(self, gradients: list[torch.Tensor | None]) -> bool:
        """Whether they all lie in their places already, as after `zero_grad(set_to_none=False)`."""
        if self._flat is None:
            return False
        start, size = self._flat.data_ptr(), self._flat.itemsize
        return all(
            own is view and view.data_ptr() == start + size * offset  # `.data` can be replaced
            for own, view, offset in zip(gradients, self._views, self._offsets, strict=True)
        )

    def _gather(self, gradients: list[torch.Tensor | None]) -> None:
        self._flat, self._views = None, []
        # A script may still hold an old gradient, which must keep its values.
        if self._shared is not None and (self._loan is None or self._loan() is None):
            loan = self._shared.numpy()
            self._loan = weakref.ref(loan)
            self._flat, owner = self._shared, torch.from_numpy(loan)
        else:
            self._flat = owner = torch.zeros(self._count, dtype=self._dtype, device=self._device)
        places = zip(self._layouts, self._offsets, strict=True)
        # Autograd must not know them as views: those refuse `detach_`, and share their write marks.
        self._views = [layout.shaped(owner, offset).data for layout, offset in places]
        targets, sources = [], []
        for (_, parameter), view, own in zip(self.parameters, self._views, gradients, strict=True):
            if own is None:
                view.zero_()
            else:
                targets.append(view)
                sources.append(own.resolve_neg())
                parameter.grad = view
        copy_many(targets, sources)
