"""All that tables use of the private names of modules, autograd, GradScaler and process groups."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import OptState

from paceline.kvstore import UsageError

number_of_backward_pass: Callable[[], int] = torch._C._current_graph_task_id


def is_within_autograd_function() -> bool:
    """As in the first pass of a reentrant checkpoint, which turns gradients off but trains."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


class ModuleWithOwnState(nn.Module):
    """Its entries in a `state_dict` are not its parameters."""

    def _save_state(self) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _load_state(self, state: dict[str, Any]) -> tuple[list[str], list[str]]:
        """Returns the names that are missing, and those not expected. It may raise ValueError."""
        raise NotImplementedError

    def _after_conversion(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._after_conversion()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: each for name, each in self._save_state().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {n[len(prefix) :]: each for n, each in state_dict.items() if n.startswith(prefix)}
        try:
            missing, unexpected = self._load_state(own)
        except UsageError:
            raise  # each further table would wait for the other workers anew
        except ValueError as error:
            error_msgs.append(str(error))
        else:
            missing_keys.extend(prefix + name for name in missing)
            unexpected_keys.extend(prefix + name for name in unexpected)


def awaits_unscaling(scaler: torch.amp.GradScaler, optimizer: object) -> bool:
    if not scaler.is_enabled() or scaler._scale is None:
        return False
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY


def add_overflow(scaler: torch.amp.GradScaler, optimizer: object, overflowed: bool) -> bool:
    """To what `unscale_` has just found, if it found any gradient. Returns whether any has."""
    assert scaler._scale is not None
    found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
    if overflowed or not found:
        found[scaler._scale.device] = torch.full_like(scaler._scale, overflowed)
    return any(each.item() for each in found.values())


def broadcast_as_ddp(group: Any, tensor: torch.Tensor) -> None:
    """From the group's first rank. Between hosts, a job of ours encrypts it."""
    c10d: Any = dist
    c10d._broadcast_coalesced(group, [tensor], tensor.nbytes, 0)


def count_collectives() -> int:
    """Those that this rank has begun in the default group."""
    c10d: Any = dist.distributed_c10d
    return int(c10d._get_default_group()._get_sequence_number_for_group())
