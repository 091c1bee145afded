"""Stand-ins that give a CPU a GPU's habits. They prove our logic, and nothing about a real card."""

import contextlib
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

needs_overlap = pytest.mark.skipif(
    not hasattr(torch._C, "_storage_Use_Count"), reason="with this PyTorch, step() always waits"
)


class Event:
    """It is reached only when somebody waits for it."""

    def __init__(self):
        self.reached = False

    def record(self, stream=None):
        pass

    def query(self):
        return self.reached

    def synchronize(self):
        self.reached = True


class Stream(torch.cpu.Stream):
    def __init__(self):
        self.waited_for = []

    def wait_stream(self, stream):
        self.waited_for.append(stream)


class Operations(TorchDispatchMode):
    """Calls back with each operation, also within backward."""

    def __init__(self, callback):
        super().__init__()
        self.callback = callback

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.callback(function, arguments)
        return function(*arguments, **(keywords or {}))


@contextlib.contextmanager
def reads_of_values():
    """Yields a list of the package's files that make a call which would synchronise a GPU."""
    files = []

    def note():
        for frame in reversed(traceback.extract_stack()):
            if "paceline/torch/" in frame.filename:
                files.append(Path(frame.filename).name)
            if "paceline/torch/" in frame.filename or "torch/optim/sgd" in frame.filename:
                return

    def inspect(function, _):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*function.tags}:
            note()

    def noting(name):
        method = getattr(torch.Tensor, name)

        def call(tensor, *arguments, **keywords):
            if name != "to" or any(isinstance(a, str) for a in (*arguments, *keywords.values())):
                note()
            return method(tensor, *arguments, **keywords)

        return mock.patch.object(torch.Tensor, name, call)

    with contextlib.ExitStack() as stack:
        # On a CPU these reach no operation.
        for name in ("tolist", "numpy", "cpu", "to"):
            stack.enter_context(noting(name))
        stack.enter_context(Operations(inspect))
        yield files


class _Remote(torch.Tensor):
    """A number without a value, on a device for which autograd has a thread."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def make():
        return torch.Tensor._make_wrapper_subclass(_Remote, (), device="remote:0")

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return _Remote.make()


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context, remote):
        return torch.ones(())

    @staticmethod
    def backward(context, gradient):
        return _Remote.make()


def add_device_with_thread():
    """Before the process's first backward pass. Returns False if PyTorch is too old for that."""
    add = getattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend", None)
    if add is not None:
        add("remote")
    return add is not None


def one_from_device(in_backward):
    """The number 1. A pass through it ends on that device, where it calls `in_backward`."""
    remote = _Remote.make().requires_grad_()
    remote.register_hook(lambda _: in_backward())
    return _Fetch.apply(remote)
