"""MXNet's row-sparse keys, as tables. Values are ours, MXNet's, or PyTorch's sparse COO tensors."""

import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline._native import UsageError
from paceline._requests import Key, Tensor
from paceline._table_requests import Ids, RowSparse, TableInit, as_ids
from paceline._tables import LookUp, RowPush, Table, Tables

Groups = Sequence[tuple[Key, list[Tensor]]]


def is_row_sparse(tensor: Tensor) -> bool:
    return (
        isinstance(tensor, RowSparse)
        or getattr(tensor, "is_sparse", False) is True
        or getattr(tensor, "stype", None) == "row_sparse"
    )


def _is_mxnet(tensor: Tensor) -> bool:
    return hasattr(tensor, "stype")


def _rows_of_coo(tensor: Tensor) -> RowSparse:
    indices, values = tensor._indices(), tensor._values()
    if tensor.sparse_dim() == 1:
        return RowSparse(indices[0], values.contiguous(), tuple(tensor.shape))
    rows, positions = indices[0].unique(return_inverse=True)
    data = values.new_zeros((len(rows), *tensor.shape[1:]))
    data.index_put_((positions, *indices[1:]), values, accumulate=True)
    return RowSparse(rows, data, tuple(tensor.shape))


def _rows_of(key: Key, tensor: Tensor, distinct: bool = False) -> RowSparse:
    if not is_row_sparse(tensor):
        raise UsageError(f"the tensors for key '{key}' are in part row-sparse, and in part dense")
    if isinstance(tensor, RowSparse):
        return tensor
    if _is_mxnet(tensor):
        return RowSparse(tensor.indices, tensor.data.asnumpy(), tensor.shape)
    if tensor.sparse_dim() == 0:
        raise UsageError(f"a sparse tensor for key '{key}' has no sparse axis of rows")
    return _rows_of_coo(tensor.detach().coalesce() if distinct else tensor.detach())


def _check_shape(table: Table, shape: Sequence[int]) -> None:
    if not shape or table.rows not in (None, shape[0]) or math.prod(shape[1:]) != table.width:
        own = table.row_sparse_shape or (table.rows, table.width)
        raise UsageError(
            f"key '{table.name}' has shape {own}, but a tensor for it has {tuple(shape)}"
        )


def table_init(key: Key, value: Tensor) -> TableInit:
    rows = _rows_of(key, value, distinct=True)
    shape = tuple(rows.shape)
    if not shape:
        raise UsageError(f"the row-sparse key '{key}' needs an axis of rows")
    width = math.prod(shape[1:])
    return TableInit(
        key, shape[0], width, values=rows.data, ids=rows.indices, row_sparse_shape=shape
    )


def row_push(table: Table, tensors: list[Tensor]) -> RowPush:
    parts = [_rows_of(table.name, tensor) for tensor in tensors]
    for part in parts:
        _check_shape(table, part.shape)
    return RowPush(table, [part.indices for part in parts], [part.data for part in parts])


def refuse_in(call: str, tensors: Groups) -> None:
    for key, listed in tensors:
        if any(map(is_row_sparse, listed)):
            raise UsageError(
                f"{call} takes only dense tensors, and one for key '{key}' is row-sparse.\n  Use "
                "init, push and row_sparse_pull."
            )


def _fill(out: Tensor, found: LookUp) -> None:
    if not (is_row_sparse(out) or _is_mxnet(out)):
        return found.scatter(out)
    order = np.argsort(found.ids)
    ids = found.ids[order]
    data = found.wait()[order].reshape(len(ids), *out.shape[1:])
    if isinstance(out, RowSparse):
        out.indices, out.data = ids, data.astype(np.asarray(out.data).dtype, copy=False)
    elif _is_mxnet(out):
        make = sys.modules["mxnet"].nd.sparse.row_sparse_array
        rows = make((data.astype(out.dtype), ids), out.shape, out.context, out.dtype)
        rows.tostype(out.stype).copyto(out)
    else:
        _fill_coo(out, ids, data)


def _fill_coo(out: Tensor, ids: NDArray[np.int64], data: NDArray[np.float32]) -> None:
    torch = sys.modules["torch"]
    indices, values = torch.from_numpy(ids)[None], torch.from_numpy(data)
    rows = torch.sparse_coo_tensor(
        indices, values, out.shape, dtype=out.dtype, check_invariants=False, is_coalesced=True
    )
    with torch.no_grad():
        out.sparse_resize_and_clear_(out.shape, 1, out.dim() - 1)
        out.copy_(rows.to(out.device))


def _flat(row_ids: Any) -> list[Ids]:
    """The lists of ids in any nesting of them. Plain numbers make one list."""
    if not isinstance(row_ids, (list, tuple)) or not row_ids or np.isscalar(row_ids[0]):
        return [row_ids]
    return [ids for nested in row_ids for ids in _flat(nested)]


def _ids_by_output(outs: Groups, row_ids: Any) -> list[Ids]:
    lists, count = _flat(row_ids), sum(len(tensors) for _, tensors in outs)
    if len(lists) == 1:
        return lists * count
    if len(lists) == count:
        return lists
    if len(lists) == len(outs):
        return [ids for ids, (_, tensors) in zip(lists, outs, strict=True) for _ in tensors]
    raise UsageError(
        f"row_sparse_pull got {len(lists)} lists of ids for {count} outputs. Give one for all, "
        "one for each key, or one for each output."
    )


def pull_rows(store: Tables, outs: Groups, row_ids: Any) -> None:
    wanted = [(store.table(key), out) for key, tensors in outs for out in tensors]
    requests: dict[tuple[str, int], tuple[Table, Ids]] = {}
    fills = []
    for (table, out), ids in zip(wanted, _ids_by_output(outs, row_ids), strict=True):
        if table.rows is None:
            raise UsageError(f"table '{table.name}' grows, so no tensor holds it. Use look_up.")
        # Of a dense tensor only the number of elements counts, as for any key.
        size = table.rows * table.width
        if is_row_sparse(out) or (hasattr(out, "shape") and math.prod(out.shape) != size):
            _check_shape(table, out.shape)
        same = table.name, id(ids)
        if same not in requests:
            requests[same] = table, as_ids(ids, table.name, whole_floats=True)
        fills.append((out, same))
    found = dict(zip(requests, store.look_up(list(requests.values())), strict=True))
    for out, same in fills:
        _fill(out, found[same])


def divide_pull(
    store: Tables, outs: Groups, ignore_sparse: bool, distributed: bool
) -> tuple[Groups, Groups]:
    """The outputs of a `pull` that are for dense keys, and those that get all rows of a table."""
    dense: list[tuple[Key, list[Tensor]]] = []
    whole: list[tuple[Key, list[Tensor]]] = []
    for key, tensors in outs:
        if ignore_sparse and any(map(is_row_sparse, tensors)):
            warnings.warn(
                f"pull ignores the row-sparse output for key '{key}'. Use row_sparse_pull.",
                stacklevel=3,
            )
            if not (tensors := [each for each in tensors if not is_row_sparse(each)]):
                continue
        if any(map(is_row_sparse, tensors)):
            table = store.table(key)
            if distributed:
                raise UsageError(
                    f"a dist store does not pull all rows of key '{table.name}', so it takes no "
                    "ignore_sparse=False.\n  Use row_sparse_pull."
                )
            whole.append((key, tensors))
        else:
            known = None if distributed else store._tables.get(str(key))
            (whole if known and known.row_sparse_shape else dense).append((key, tensors))
    return dense, whole
