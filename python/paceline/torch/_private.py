"""The names that PyTorch does not promise to keep. A test tries each on the installed version."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import dataloader

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)

LoaderIterator = dataloader._BaseDataLoaderIter
leaves_of = _pytree.tree_leaves
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_function: Any = torch._C._disabled_torch_function_impl


def write_mark(tensor: torch.Tensor) -> tuple[int, int]:
    """Changes with every write, but for those through `.data` or another library."""
    return tensor._version, (tensor._values() if tensor.is_sparse else tensor).data_ptr()


def entries_of(sparse: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its own indices and values, also if it is not coalesced."""
    return sparse._indices(), sparse._values()


def may_have_alias(tensor: torch.Tensor) -> bool:
    """Whether another tensor may share its memory. PyTorch 2.4 and 2.5 cannot always tell."""
    use_count = getattr(torch._C, "_storage_Use_Count", None)
    # The tensor and the object that this asks through are the storage's only usual owners.
    return use_count is None or bool(use_count(tensor.untyped_storage()._cdata) > 2)


def copy_many(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """With few kernels on a GPU. The targets have one type, and no tensor has a lazy sign."""
    if targets:
        torch._foreach_copy_(targets, sources)


def norms_of_many(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In float64, with few kernels on a GPU."""
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float64))


def scale_many(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def is_unscaling(function: Any) -> bool:
    """Whether it is GradScaler's operation, which sets its second argument to 1 for an overflow."""
    return "_amp_foreach_non_finite_check_and_unscale_" in str(function)


def tensor_without_values(kind: type[_Subclass], like: torch.Tensor) -> _Subclass:
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
    )


def running_node() -> torch.autograd.graph.Node | None:
    """The node of a backward pass that this thread is within."""
    return torch._C._current_autograd_node()


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """Of the innermost backward pass that this thread is within."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def buffer_names(module: nn.Module) -> list[str]:
    """Also of those that are None for now, but not of its children's."""
    return list(module._buffers.keys())


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in getattr(module, "_non_persistent_buffers_set", ())


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped in this one, or else this one."""
    children: Any = module._modules  # TorchScript's is no dict
    return children["_orig_mod"] if "_orig_mod" in children else module  # noqa: SIM401


def step_in_place_of(optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
    """Its hooks run around `step`, and its schedulers do not warn that it has never stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
    return torch.optim.Optimizer.profile_hook_step(lambda _: step())(optimizer)


def communication_hooks(wrapper: DistributedDataParallel) -> Sequence[Callable[..., Any]]:
    return [hook for hook, _ in wrapper._comm_hooks]


def is_within_join(wrapper: DistributedDataParallel) -> bool:
    """From the first Join on, since nothing marks its end."""
    return bool(wrapper._join_config.enable)


def exchanges_under_no_sync(wrapper: DistributedDataParallel) -> bool:
    """As it does for `delay_all_reduce_named_params`."""
    return bool(wrapper._delay_all_reduce_params)
