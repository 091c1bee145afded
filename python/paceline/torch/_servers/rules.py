"""PyTorch's optimizers in the servers' terms."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paceline.kvstore import KeyArray, Optimizer, RowOptimizer, UsageError
from paceline.torch._sparse.rows import sparse_weights

ONLY_FOR_ROWS = (torch.optim.Adagrad, torch.optim.SparseAdam)


def weights_in_tables(optimizer: torch.optim.Optimizer, model: nn.Module) -> set[int]:
    """The ids of its parameters that the servers update by row."""
    kind = type(optimizer)
    if kind not in (torch.optim.SGD, *ONLY_FOR_ROWS):
        return set()
    groups = optimizer.param_groups
    own = {id(p) for group in groups for p in group["params"] if p.dim() > 0 and p.numel() > 0}
    return own if kind is torch.optim.SparseAdam else own & sparse_weights(model)


def check_group(
    optimizer: torch.optim.Optimizer, group: Mapping[str, Any], model: nn.Module
) -> None:
    """Raises unless the servers can do what `optimizer` does to the group."""
    in_tables = weights_in_tables(optimizer, model)
    trained = {id(p) for p in group["params"] if p.requires_grad and p.numel() > 0}
    if type(optimizer) not in ONLY_FOR_ROWS or trained - in_tables:
        rule_of(optimizer, group)
    if not (rows := trained & in_tables):
        return
    row_rule_of(optimizer, group)
    for name, module in model.named_modules():
        renormalises = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm
        if renormalises and id(module.weight) in rows:
            raise UsageError(
                f"'{name or type(module).__name__}' has max_norm, by which each worker would "
                "change rows that the servers hold.\n  Leave that out, and normalise the output."
            )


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


def row_rule_of(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> RowOptimizer:
    """The rule that does what `optimizer` does to the `weights_in_tables` of a group."""
    kind = type(optimizer)
    for option in ("momentum", "weight_decay", "differentiable"):
        if group.get(option):
            raise UsageError(
                f"the servers cannot run {kind.__name__} with {option} on a sparse weight, since "
                f"they change only the rows that a step has used.\n  Give that weight a group with "
                f'no {option}, or in sync mode pass update="workers".'
            )
    rate, rescale = float(group["lr"]), -1 if group.get("maximize") else 1
    if kind is torch.optim.SGD:
        return RowOptimizer("sgd", rate, rescale=rescale)
    epsilon = float(group["eps"])
    if kind is torch.optim.SparseAdam:
        beta1, beta2 = map(float, group["betas"])
        return RowOptimizer(
            "sparse_adam", rate, beta1=beta1, beta2=beta2, epsilon=epsilon, rescale=rescale
        )
    return RowOptimizer(
        "adagrad",
        rate,
        epsilon=epsilon,
        rate_decay=float(group["lr_decay"]),
        # Adagrad ignores a group's own.
        initial_accumulator=float(optimizer.defaults["initial_accumulator_value"]),
        rescale=rescale,
    )


def row_state_arrays(rule: RowOptimizer) -> tuple[str, ...]:
    """The names of a table's arrays of state, in its weight's entry of `state_dict()`."""
    return {"adagrad": ("sum",), "sparse_adam": ("exp_avg", "exp_avg_sq")}.get(rule.rule, ())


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
        "without amsgrad. Adagrad and SparseAdam must hold only weights with sparse gradients.\n  "
        'Pass update="workers", which takes any optimizer, in sync mode.'
    )
