"""The arguments of a store's calls, and what it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

from paceline._native import UsageError, WholeStep

# An integer is the same key as its decimal string.
Key: TypeAlias = str | int

# Contiguous float32, float16 or bfloat16 elements, on the host or on a CUDA device, in any object
# that has DLPack or the buffer protocol. Only their number must match the key, not their shape.
# On the host they may start at any byte. Calls without keys say which other elements they take.
Tensor: TypeAlias = Any

Rule: TypeAlias = Literal["assign", "sgd", "nag", "adam", "torch_adam", "adamw", "running_average"]
# What the store holds for each element: w, m, v, and the number of updates that made them.
KeyArray: TypeAlias = Literal["values", "first_moment", "second_moment", "updates"]
Reduction: TypeAlias = Literal["sum", "mean", "per_worker"]
ReduceOp: TypeAlias = Literal["sum", "min", "max"]
Wait: TypeAlias = Literal["input", "copies", "exchange", "peers"]

_ADAM = ("learning_rate", "weight_decay", "beta1", "beta2", "epsilon")
_SGD = ("learning_rate", "weight_decay", "momentum")
_SETTINGS_OF_RULE = {
    "assign": (),
    "sgd": _SGD,
    "nag": _SGD,
    "adam": _ADAM,
    "torch_adam": _ADAM,
    "adamw": _ADAM,
    "running_average": ("momentum",),
}


@dataclass(frozen=True, slots=True)
class Optimizer:
    """What the store does with g, the pushed values after reduction. With d = g + weight_decay * w:

    assign           w = g
    sgd              m = momentum * m + d;  w -= lr * m
    nag              m = momentum * m + d;  w -= lr * (d + momentum * m)
    adam             MXNet's: moments of d; epsilon is added before the bias correction
    torch_adam       PyTorch's: moments of d; epsilon is added after the bias correction
    adamw            PyTorch's: moments of g; w shrinks by lr * weight_decay
    running_average  w = momentum * w + (1 - momentum) * g

    A setting that the rule would not use is refused, unless it is zero or the default.
    """

    rule: Rule = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    rescale: float = 1.0  # MXNet's rescale_grad
    # For loss scaling. A gradient that is not finite skips its whole step, and `Ticket.overflowed`
    # says so, where it would otherwise fail the job. See `KVStore.commit`. Under "assign" such
    # values always pass, and this lets those too large for float16 on the wire become infinite.
    skips_overflow: bool = False
    compensates_staleness: bool = False  # in async mode
    rounds_as_torch: bool = False  # round at the points where PyTorch does on a CPU

    def __post_init__(self) -> None:
        used = _SETTINGS_OF_RULE.get(self.rule, _ADAM + _SGD)  # the store refuses another rule
        for name, default in _DEFAULT_SETTINGS:
            if name not in used and getattr(self, name) not in (0, default):
                takes = f"It takes {', '.join(used)}." if used else "It only stores the sum."
                raise UsageError(f"the rule '{self.rule}' has no use for {name}. {takes}")


_DEFAULT_SETTINGS = [
    (each.name, each.default) for each in fields(Optimizer) if each.name in _ADAM + _SGD
]


@dataclass(frozen=True, slots=True)
class KeyInit:
    """A key for `KVStore.init_keys`. Only worker 0's value is read."""

    key: Key
    value: Tensor | None  # None: zeros, which are not sent; it needs a `shape`
    optimizer: Optimizer | None = None  # None: the store's
    shape: tuple[int, ...] | None = None  # in memory, row-major; None: the value's
    axis_order: tuple[int, ...] = ()  # axis i in the model file is axis_order[i] in memory
    counter_name: str = ""  # the model file also holds the key's update count under this name
    saved: bool = True  # False: the model file lacks the key's values
    transient: bool = False  # checkpoints lack the key, and a resume does not look for it


@dataclass(frozen=True, slots=True)
class PushPull:
    """One key's share of `KVStore.exchange`. A list of tensors has one for each device."""

    key: Key
    value: Tensor | list[Tensor] | None  # None needs a weight of zero
    out: Tensor | list[Tensor] | None = None  # may be the value itself; None: only push
    priority: int = 0  # larger goes first
    weight: float = 1.0  # zero takes part in the round without values
    # "mean" divides by the sum of the workers' weights, and "per_worker" by their number.
    reduction: Reduction = "sum"
    optimizer: Optimizer | None = None  # for this push, in place of the key's or the store's
    step: int | None = None  # for messages; None: the number of earlier pushes
    whole_step: WholeStep | None = None  # the push takes effect only when that is committed


@dataclass(frozen=True, slots=True)
class ModelTensor:
    """One tensor for `KVStore.save_model`."""

    name: str
    dtype: str  # as safetensors spells it: "F32", "BF16", "I64", "BOOL", "F8_E4M3"...
    shape: Sequence[int]
    data: Callable[[], Tensor]  # gives its bytes, as a contiguous array of any type on the host
    may_be_nonfinite: bool = False  # otherwise a NaN or an infinity fails the job, as divergence


@dataclass(frozen=True, slots=True)
class Debt:
    """A lost worker owes its share of the steps from `first_step` up to `Terms.step`."""

    rank: int
    place: int  # under the terms that end
    first_step: int


@dataclass(frozen=True, slots=True)
class Terms:
    """What holds from a regroup on."""

    generation: int  # grows with each change of membership
    step: int  # sync: the next; async: how many are finished
    members: int
    place: int  # from 0, in order of rank
    members_before: int
    lost: tuple[Debt, ...]
    joined: bool  # this worker enters now, and must pull
    state: str  # for a joiner: what another worker brought to this regroup
    checkpoint: bool  # take one before the next push
    stop: bool  # then close the store, which raises JobStopped
    repeat_validation: bool
    next_lease: int  # async: the batches to do are `open_leases`, and all from this one on
    open_leases: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Resumed:
    """The checkpoint that a job goes on from."""

    step: int
    program_state: str
    states: Mapping[str, int]  # for `read_state`, with their sizes in bytes
