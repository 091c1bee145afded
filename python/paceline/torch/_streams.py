"""Orders work among a GPU's streams. On a CPU, PyTorch's streams and events do nothing."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def _backend(device: torch.device) -> Any:
    return torch.cuda if device.type == "cuda" else torch.cpu


def record_event(device: torch.device) -> Any:
    """An event after the work that is queued on the device's current stream."""
    backend = _backend(device)
    event = backend.Event()
    event.record(backend.current_stream(device.index))
    return event


def record_timing_event(device: torch.device) -> Any:
    """An event after the work that a GPU has been given; None for a CPU."""
    if device.type != "cuda":
        return None
    cuda: Any = torch.cuda
    event = cuda.Event(enable_timing=True)
    event.record(cuda.current_stream(device))
    return event


class SavedStream:
    """The stream that was current on a device when this was made."""

    def __init__(self, device: torch.device) -> None:
        self._backend = _backend(device)
        self._index = device.index
        self._stream = self._backend.current_stream(self._index)
        self._joined = [self._stream]  # those that follow the work which was queued here

    def join(self) -> None:
        """Makes later work on the current stream wait for what `entered` has queued on this one."""
        current = self._backend.current_stream(self._index)
        # A graph cannot wait for work outside it, and its capture begins on an idle GPU.
        if current not in self._joined and not is_capturing():
            current.wait_stream(self._stream)
            self._joined.append(current)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Queues the block's work on this stream, and then joins it."""
        if self._backend.current_stream(self._index) == self._stream:
            yield
            return
        with self._backend.stream(self._stream):
            yield
        self.join()


class Producers:
    """The streams on which backward has made some gradients."""

    def __init__(self) -> None:
        self._streams: set[Any] = set()

    def add_current(self, parameter: torch.Tensor) -> None:
        if parameter.is_cuda:
            self._streams.add(torch.cuda.current_stream(parameter.device))

    def join(self, gradients: Iterable[torch.Tensor | None]) -> None:
        """The current stream may then read the gradients, and the caller may drop them."""
        others = [each for each in self._streams if each != torch.cuda.current_stream(each.device)]
        self._streams.clear()
        for stream in others:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        for gradient in gradients if others else ():
            if gradient is not None and gradient.is_cuda:
                gradient.record_stream(torch.cuda.current_stream(gradient.device))


def on_idle_stream(device: torch.device) -> AbstractContextManager[None]:
    """For tensors that are known to be ready: they add no queued work to what the store awaits."""
    return torch.cuda.stream(_idle_stream(device)) if device.type == "cuda" else nullcontext()


@functools.cache
def _idle_stream(device: torch.device) -> Any:
    return _backend(device).Stream(device)


def is_capturing() -> bool:
    """Within a CUDA graph nothing may be timed or read."""
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
