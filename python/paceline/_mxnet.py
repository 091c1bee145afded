"""MXNet's conventions for the arguments of a store."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, cast

from paceline._native import UsageError
from paceline._requests import Key, KeyInit, Optimizer, Rule, Tensor

_CHECKPOINTS = "optimizer state lives on the servers. Use checkpoint(), and launch with --resume."
_REFUSALS = {
    "save_optimizer_states": _CHECKPOINTS,
    "load_optimizer_states": _CHECKPOINTS,
    "_set_updater": "servers run no Python. Use set_optimizer, or update with the pulled sum.",
}
_RULES: dict[str, Rule] = {"SGD": "sgd", "NAG": "nag", "Adam": "adam"}


def refuse(feature: str) -> NoReturn:
    raise NotImplementedError(f"{feature} is not supported: {_REFUSALS[feature]}")


def pair(key: Key | Sequence[Key], value: Tensor) -> list[tuple[Key, Tensor]]:
    """Each key with its tensor, or with its list of them."""
    if isinstance(key, (str, bytes)) or not isinstance(key, Sequence):
        return [(cast(Key, key), value)]
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"a list of keys needs a list of tensors, not {type(value).__name__}")
    if len(key) != len(value):
        raise UsageError(f"{len(key)} keys came with {len(value)} tensors or lists of them")
    return list(zip(key, value, strict=True))


def group(key: Key | Sequence[Key], value: Tensor) -> list[tuple[Key, Tensor]]:
    """As `pair`, but a key that is named several times gets one list of all its tensors."""
    groups: dict[str, tuple[Key, list[Tensor]]] = {}
    for name, tensors in pair(key, value):
        listed = tensors if isinstance(tensors, (list, tuple)) else [tensors]
        groups.setdefault(str(name), (name, []))[1].extend(listed)
    return list(groups.values())


def inits(key: Key | Sequence[Key], value: Tensor) -> list[KeyInit]:
    return [KeyInit(name, _only(name, tensors)) for name, tensors in pair(key, value)]


def _only(key: Key, value: Tensor) -> Tensor:
    if not isinstance(value, (list, tuple)):
        return value
    if len(value) != 1:
        raise UsageError(f"key '{key}' is initialised with one tensor, not a list of {len(value)}")
    return value[0]


def compression(params: Mapping[str, Any]) -> tuple[str, float]:
    if "type" not in params or not params.keys() <= {"type", "threshold"}:
        raise UsageError(
            f"gradient compression takes 'type' and optionally 'threshold'; got {list(params)}"
        )
    return params["type"], float(params.get("threshold", 0.5))


def optimizer(given: Any) -> Optimizer:
    """Takes ours, or one of MXNet's whose rule the servers have."""
    if isinstance(given, Optimizer):
        return given
    kind = type(given)
    if not kind.__module__.startswith("mxnet.") or kind.__name__ not in _RULES:
        raise TypeError(
            "set_optimizer takes a paceline.kvstore.Optimizer, or MXNet's SGD, NAG or Adam; got "
            f"{kind.__module__}.{kind.__name__}. For PyTorch's, see paceline.torch."
        )
    for name in ("clip_gradient", "lr_scheduler"):
        if getattr(given, name) is not None:
            raise NotImplementedError(f"an optimizer's {name} is not supported on the servers")
    for name in ("lr_mult", "wd_mult", "param_dict", "begin_num_update"):
        if getattr(given, name):
            raise NotImplementedError(
                f"an optimizer's {name} is not supported. Give keys optimizers of their own, "
                "with init_keys."
            )
    extras = ("momentum", "beta1", "beta2", "epsilon")
    return Optimizer(
        _RULES[kind.__name__],
        learning_rate=given.lr,
        weight_decay=given.wd,
        rescale=given.rescale_grad,
        **{name: getattr(given, name) for name in extras if hasattr(given, name)},
    )
