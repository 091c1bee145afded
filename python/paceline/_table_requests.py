"""The arguments of a store's calls on tables."""

from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from paceline import _native
from paceline._native import UsageError
from paceline._requests import Key, Tensor

# Integers in an array, a tensor or a list, of any shape. A contiguous array of int64 is fastest.
Ids: TypeAlias = Any

RowRule: TypeAlias = Literal["assign", "sgd", "nag", "adagrad", "rowwise_adagrad", "sparse_adam"]

_SGD = ("learning_rate", "weight_decay", "momentum")
_ADAGRAD = ("learning_rate", "weight_decay", "epsilon", "rate_decay", "initial_accumulator")
_SETTINGS_OF_RULE = {
    "assign": (),
    "sgd": _SGD,
    "nag": _SGD,
    "adagrad": _ADAGRAD,
    "rowwise_adagrad": _ADAGRAD,
    "sparse_adam": ("learning_rate", "weight_decay", "beta1", "beta2", "epsilon"),
}


def as_ids(ids: Ids, table: str, whole_floats: bool = False) -> NDArray[np.int64]:
    """MXNet's programs keep ids in floats, which pass with `whole_floats`."""
    if type(ids) is np.ndarray and ids.dtype == np.int64 and ids.flags.carray:
        return ids
    if hasattr(ids, "asnumpy"):
        ids = ids.asnumpy()
    elif hasattr(ids, "__torch_function__"):
        ids = ids.detach().cpu().numpy()
    elif hasattr(ids, "__cuda_array_interface__") and hasattr(ids, "get"):
        ids = ids.get()
    array = np.asarray(ids)
    if whole_floats and array.dtype.kind == "f":
        wrong = array[(array != np.floor(array)) | (np.abs(array) > np.float64(2**53))]
        if wrong.size:
            raise UsageError(f"table '{table}' has no row {wrong[0]}: ids are whole numbers")
    elif array.size and array.dtype.kind not in "iu":
        raise TypeError(f"the ids for table '{table}' must be 64-bit integers, not {array.dtype}")
    return array.astype(np.int64, order="C")


@dataclass(frozen=True, slots=True)
class RowOptimizer:
    """What a table does to the rows that a round names. The others keep their values and state.

    With g the pushed rows after reduction, d = g + weight_decay * w, and t the table's updates:

    assign           w = g. As in MXNet, this one also clears all other rows.
    sgd              m = momentum * m + d;  w -= lr * m
    nag              m = momentum * m + d;  w -= lr * (d + momentum * m)
    adagrad          s += d * d;  w -= lr / (1 + (t - 1) * rate_decay) * d / (sqrt(s) + epsilon)
    rowwise_adagrad  the same, with one s for the row, which gains the mean of d * d
    sparse_adam      moments of d; epsilon is added before the bias correction

    A setting that the rule would not use is refused, unless it is zero or the default.
    """

    rule: RowRule = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    rate_decay: float = 0.0
    initial_accumulator: float = 0.0  # Adagrad's first s
    rescale: float = 1.0  # MXNet's rescale_grad

    def __post_init__(self) -> None:
        # The store refuses another rule.
        for name, default in _UNUSED_BY_RULE.get(self.rule, ()):
            if getattr(self, name) not in (0, default):
                used = _SETTINGS_OF_RULE[self.rule]
                takes = f"It takes {', '.join(used)}." if used else "It only stores the sum."
                raise UsageError(f"the rule '{self.rule}' has no use for {name}. {takes}")


_UNUSED_BY_RULE = {
    rule: [
        (each.name, each.default)
        for each in fields(RowOptimizer)
        if each.name not in (*used, "rule", "rescale")
    ]
    for rule, used in _SETTINGS_OF_RULE.items()
}


@dataclass(frozen=True, slots=True)
class FirstRows:
    """The values of a row that has had no update. They follow from the seed and the id alone."""

    kind: Literal["zeros", "normal", "uniform"] = "zeros"
    scale: float = 1.0  # the deviation, or the bound either side of zero
    seed: int = 0  # from 0 to 2**64 - 1

    def of(self, ids: Ids, width: int) -> NDArray[np.float32]:
        """A row for each id, in the order given. It needs no store."""
        return np.asarray(_native.first_rows(self, as_ids(ids, "first rows"), width))


@dataclass(frozen=True, slots=True)
class TableInit:
    """A table for `KVStore.init_tables`. Only worker 0's `first`, `values` and `ids` count."""

    key: Key
    rows: int | None  # its ids are below this; None: it grows, and takes any int64
    width: int
    first: FirstRows = FirstRows()
    optimizer: RowOptimizer | None = None  # None: the store's
    admit_after: int = 1  # a growing table makes a row once this many updates have named its id
    memory_limit: int = 0  # bytes of a growing table over all servers; zero: none
    values: Tensor | None = None  # the first rows of `ids`, or without those, all
    ids: Ids | None = None
    saved: bool = True  # False: the model file lacks the table
    row_sparse_shape: tuple[int, ...] = ()  # `KVStore.init` sets it, for a row-sparse key


@dataclass(slots=True, eq=False)
class RowSparse:
    """A tensor of `shape` that is zero but for the rows `indices`, which hold `data`.

    It is to NumPy what a RowSparseNDArray is to MXNet. In a push, the rows of equal indices are
    summed. A pull replaces both arrays, with ascending indices and the type that `data` had.
    """

    indices: Ids
    data: Tensor
    shape: tuple[int, ...]

    @staticmethod
    def zeros(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> "RowSparse":
        return RowSparse(np.empty(0, np.int64), np.empty((0, *shape[1:]), dtype), shape)

    def to_dense(self) -> NDArray[Any]:
        data = np.asarray(self.data)
        dense = np.zeros(self.shape, data.dtype)
        indices = np.asarray(self.indices, np.int64).ravel()
        np.add.at(dense, indices, data.reshape(len(indices), *self.shape[1:]))
        return dense
