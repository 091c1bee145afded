"""PyTorch's optimizers in the servers' terms."""

from collections.abc import Mapping
from typing import Any

import torch

from paceline.kvstore import KeyArray, Optimizer, UsageError


def rule_of(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> Optimizer:
    """The rule that does what `optimizer` does to a group."""
    kind = type(optimizer)
    # A subclass may have changed the arithmetic.
    if kind not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise _unsupported(kind.__name__)
    for option in ("dampening", "amsgrad", "differentiable"):
        if group.get(option):
            raise _unsupported(f"{kind.__name__} with {option}")
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    rescale = -1 if group.get("maximize") else 1
    if kind is torch.optim.SGD:
        return Optimizer(
            "nag" if group["nesterov"] else "sgd",
            rate,
            float(group["momentum"]),
            decay,
            rescale=rescale,
            rounds_as_torch=True,
        )
    decoupled = kind is torch.optim.AdamW or group.get("decoupled_weight_decay")
    return Optimizer(
        "adamw" if decoupled else "torch_adam",
        rate,
        weight_decay=decay,
        beta1=float(group["betas"][0]),
        beta2=float(group["betas"][1]),
        epsilon=float(group["eps"]),
        rescale=rescale,
        rounds_as_torch=True,
    )


def state_arrays(rule: Optimizer) -> dict[str, KeyArray]:
    """The servers' arrays, by their names in a parameter's entry of `state_dict()`."""
    if rule.rule in ("torch_adam", "adamw"):
        return {"exp_avg": "first_moment", "exp_avg_sq": "second_moment"}
    return {"momentum_buffer": "first_moment"} if rule.momentum != 0 else {}


def counts_steps(rule: Optimizer) -> bool:
    return rule.rule in ("torch_adam", "adamw")


def _unsupported(what: str) -> UsageError:
    return UsageError(
        f"the servers cannot run {what}. They have SGD without dampening, and Adam and AdamW "
        'without amsgrad.\n  Pass update="workers", which takes any optimizer, in sync mode.'
    )
