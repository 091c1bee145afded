"""Lets `step()` return while new weights are still on their way.

Until a parameter's have been put in place, its class is one that does so at its first use: in its
module's forward, in any PyTorch operation, or when it is saved, copied or printed.

On a GPU they are put in place on the stream that `step()` ran on, where a script expects its update
to have been queued. The script's other streams were ordered after that one before the copy was
queued, so they join it again.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from paceline.torch._backward import untraced
from paceline.torch._forwards import forwards
from paceline.torch._packet import is_plain
from paceline.torch._private import own_parameters, uncompiled, without_subclass_functions
from paceline.torch._streams import SavedStream

# Puts the new weights in place. The argument tells whether they are wanted for a training pass.
Arrive = Callable[[bool], None]
# Puts the rows of these ids in place, which is all that a look-up needs.
FetchRows = Callable[[torch.Tensor], None]

_PROPERTIES = "device dtype grad grad_fn is_cpu is_cuda is_leaf layout ndim requires_grad shape"
_METHODS = "dim element_size is_complex is_contiguous is_floating_point numel size stride"
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.Tensor.grad.__set__,  # type: ignore[union-attr]
}
_LOOK_UPS = {nn.functional.embedding, nn.functional.embedding_bag}
_ESCAPE_AUTOGRAD = {torch.Tensor.data.__get__, torch.Tensor.detach}  # type: ignore[attr-defined]


class _Arrivals:
    def __init__(self) -> None:
        self.training = False  # the latest forward since step() was a training pass
        self._expected: dict[int, Arrive] = {}
        self._by_rows: dict[int, FetchRows] = {}  # for some of those
        self._streams: dict[int, SavedStream] = {}  # of each parameter's latest step()
        self._lock = threading.RLock()

    def can_watch(self, parameter: nn.Parameter) -> bool:
        return type(parameter) is nn.Parameter and not forwards.compiled

    def forget(self, parameter: nn.Parameter) -> None:
        """Its latest step has put its weights in place."""
        self._streams.pop(id(parameter), None)

    def cancel(self, parameter: nn.Parameter) -> None:
        """If it is awaited, it keeps the weights that it has."""
        if self._expected.pop(id(parameter), None) is not None:
            self._by_rows.pop(id(parameter), None)
            parameter.__class__ = nn.Parameter

    def expect(
        self, parameter: nn.Parameter, arrive: Arrive, fetch_rows: FetchRows | None = None
    ) -> None:
        if fetch_rows is not None:
            self._by_rows[id(parameter)] = fetch_rows
        self.training = False
        self._expected[id(parameter)] = arrive
        self._streams[id(parameter)] = SavedStream(parameter.device)
        parameter.__class__ = AwaitedParameter

    def settle(self, parameter: object, for_training: bool) -> None:
        """Does nothing unless `parameter` is awaited."""
        if type(parameter) is not AwaitedParameter:
            return
        with self._lock:
            if (arrive := self._expected.get(id(parameter))) is not None:
                stream = self._streams[id(parameter)]
                with without_subclass_functions(), stream.entered():
                    arrive(for_training)
                del self._expected[id(parameter)]
                self._by_rows.pop(id(parameter), None)
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]

    def settle_rows(self, ids: torch.Tensor, weight: object) -> bool:
        """Returns whether that has done for a look-up, in place of `settle`."""
        if (fetch_rows := self._by_rows.get(id(weight))) is None or not is_plain(ids):
            return False
        with self._lock:
            fetch_rows(ids)
        return True

    def settle_all_in(self, values: Iterable[object], for_training: bool) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self.settle_all_in(value, for_training)
            else:
                self.settle(value, for_training)

    def before_forward(self, module: nn.Module, _: tuple[Any, ...]) -> None:
        """For extensions, TorchScript and compiled code, which read a tensor unannounced."""
        if self._expected:
            self.training = module.training and torch.is_grad_enabled()
        opaque = isinstance(module, torch.jit.ScriptModule) or uncompiled(module) is not module
        for parameter in module.parameters() if opaque else own_parameters(module).values():
            if type(parameter) is AwaitedParameter:
                if opaque or id(parameter) not in self._by_rows:
                    self.settle(parameter, self.training)
            elif (stream := self._streams.get(id(parameter))) is not None:
                stream.join()


arrivals = _Arrivals()


class AwaitedParameter(nn.Parameter):
    """A parameter that still holds the weights from before the last step."""

    @classmethod
    @untraced
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function in _NEED_NO_VALUES:
            with without_subclass_functions():
                return function(*arguments, **keywords)
        training = arrivals.training and torch.is_grad_enabled()
        if function in _LOOK_UPS and arrivals.settle_rows(*arguments[:2]):
            arrivals.settle_all_in((*arguments[2:], *keywords.values()), training)
            with without_subclass_functions():
                return function(*arguments, **keywords)
        arrivals.settle_all_in(
            (*arguments, *keywords.values()), training and function not in _ESCAPE_AUTOGRAD
        )
        return function(*arguments, **keywords)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        arrivals.settle(self, for_training=False)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        arrivals.settle(self, for_training=False)
        return self.__reduce_ex__(protocol)
