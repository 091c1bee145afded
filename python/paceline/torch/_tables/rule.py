"""A table's optimizer, from PyTorch's names and defaults to the servers' terms."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from paceline.kvstore import RowOptimizer, UsageError

_ADAGRAD = {
    "lr": 1e-2,
    "lr_decay": 0.0,
    "weight_decay": 0.0,
    "initial_accumulator_value": 0.0,
    "eps": 1e-10,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3, "momentum": 0.0, "weight_decay": 0.0, "nesterov": False},
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "sparse_adam": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8},
}
_FIELDS = {
    "lr": "learning_rate",
    "momentum": "momentum",
    "weight_decay": "weight_decay",
    "lr_decay": "rate_decay",
    "initial_accumulator_value": "initial_accumulator",
    "eps": "epsilon",
}


class Rule:
    def __init__(self, name: str, given: Mapping[str, Any]) -> None:
        if name not in _DEFAULTS:
            names = ", ".join(f'"{each}"' for each in _DEFAULTS)
            raise UsageError(f"a table's optimizer must be one of {names}, not {name!r}")
        settings = {**_DEFAULTS[name], "maximize": False}
        if unknown := sorted(given.keys() - settings.keys()):
            raise TypeError(
                f"a table with optimizer=\"{name}\" has no argument '{unknown[0]}'. That optimizer "
                f"takes {', '.join(settings)}."
            )
        settings |= given
        fields: dict[str, Any] = {
            field: checked(key, settings[key]) for key, field in _FIELDS.items() if key in settings
        }
        if "betas" in settings:
            fields["beta1"], fields["beta2"] = (checked("betas", b, 1) for b in settings["betas"])
        if fields.get("epsilon") == 0:
            raise UsageError("a table's eps must be above 0")
        if settings.get("nesterov") and not settings["momentum"]:
            raise UsageError("nesterov=True needs a momentum above 0")
        rule: Any = "nag" if settings.get("nesterov") else name
        self.name = name
        self.lr: float = fields["learning_rate"]
        self._latest = RowOptimizer(rule, rescale=-1 if settings["maximize"] else 1, **fields)

    def scaled(self, factor: float = 1.0) -> RowOptimizer:
        """With that multiple of the table's rate."""
        if (rate := self.lr * factor) != self._latest.learning_rate:
            self._latest = dataclasses.replace(self._latest, learning_rate=rate)
        return self._latest

    @property
    def state_names(self) -> tuple[str, ...]:
        """Of the servers' arrays, as PyTorch's optimizers call them."""
        if self.name == "sgd":
            return ("momentum_buffer",) if self._latest.momentum else ()
        return ("exp_avg", "exp_avg_sq") if self.name == "sparse_adam" else ("sum",)

    def state_width(self, width: int) -> int:
        return 1 if self.name == "rowwise_adagrad" else width


def checked(name: str, value: Any, below: float = math.inf) -> float:
    if not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below}"
        raise UsageError(f"a table's {name} must be at least 0 and {bound}, not {value!r}")
    return float(value)
