"""The weights and buffers of a script's models, as a checkpoint holds them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paceline.kvstore import Error
from paceline.torch._model_file import ModelState
from paceline.torch._packet import is_plain, type_name
from paceline.torch._private import buffer_names
from paceline.torch._tables.table import dense_only

Models = Mapping[str, nn.Module]  # by the prefix of their names


class Mismatch(Exception):
    """The script differs from the one that saved the state."""


@dense_only()
def weights_of(models: Models, keep_vars: bool = False) -> dict[str, Any]:
    return {
        prefix + name: value
        for prefix, model in models.items()
        for name, value in model.state_dict(keep_vars=keep_vars).items()
    }


def require_finite(models: Models, step: int) -> None:
    """Checkpoints of a diverged model would push out the last good one."""
    for prefix, model in models.items():
        values, may_be_nonfinite, _ = ModelState.of(model)
        for name, value in values.items():
            if name in may_be_nonfinite or not (torch.is_tensor(value) and is_plain(value)):
                continue
            checked = value.is_floating_point() and value.itemsize > 1 and value.numel() > 0
            if checked and not torch.stack(value.aminmax()).isfinite().all():
                raise Error(
                    f"'{prefix}{name}' has a NaN or an infinity after step {step}, so training has "
                    "diverged. The earlier checkpoints are kept.\n  Lower the learning rate, or "
                    "lengthen the warm-up."
                )


@dense_only()
def load_weights(models: Models, saved: Mapping[str, Any], partial: bool = False) -> None:
    """With `partial`, what is not `saved` stays as it is."""
    left = dict(saved)
    states = []
    for prefix, model in models.items():
        _fit_buffers(model, prefix, saved)
        # Its own has the versions of the modules, which some of them need.
        state = model.state_dict()
        for name, own in state.items():
            if prefix + name not in left and not partial:
                raise Mismatch(f"the model has '{prefix}{name}' here, and not there")
            state[name] = value = left.pop(prefix + name, own)
            if torch.is_tensor(own) and _form(value) != _form(own):
                raise Mismatch(f"'{prefix}{name}' is {_form(value)} there, and {_form(own)} here")
        states.append(state)
    if left:
        raise Mismatch(f"the model has '{next(iter(left))}' there, and not here")
    for model, state in zip(models.values(), states, strict=True):
        model.load_state_dict(state)


def _fit_buffers(model: nn.Module, prefix: str, saved: Mapping[str, Any]) -> None:
    """Training may have filled an empty buffer, or resized one."""
    device = next((each.device for each in model.parameters()), None)
    for path, module in model.named_modules():
        for name in buffer_names(module):
            value, own = saved.get(prefix + f"{path}.{name}".lstrip(".")), getattr(module, name)
            if torch.is_tensor(value) and (own is None or _form(own) != _form(value)):
                setattr(module, name, value.to(device if own is None else own.device))


def _form(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return f"a {type(value).__name__}"
    return f"{type_name(value)} of shape {tuple(value.shape)}"
