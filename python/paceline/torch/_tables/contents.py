"""A whole table, or its optimizer's state, as the tensors of a `state_dict`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from paceline._native import host_memory
from paceline.kvstore import UsageError
from paceline.torch._members import Members
from paceline.torch._tables.gradients import Ids, Values
from paceline.torch._tables.loaders import Loaders
from paceline.torch._tables.table import Home, Table

_PIECE_BYTES = 4 << 20


def read_without_home(table: Table, ids: Ids) -> Values:
    """`ids` ascend."""
    spec = table.spec
    if spec.rows is None:
        values = np.zeros((len(ids), spec.width), np.float32)
        if table.loaded is not None and (held := table.loaded[0]) is not None and len(held):
            at = np.searchsorted(held, ids).clip(max=len(held) - 1)
            values[held[at] == ids] = table.loaded[1][at[held[at] == ids]]
        return values
    if len(wrong := ids[(ids < 0) | (ids >= spec.rows)]):
        raise UsageError(f"table '{table.name}' has {spec.rows} rows, and so no id {wrong[0]}")
    if table.loaded is not None:
        return table.loaded[1][ids]
    values = spec.first.of(ids, spec.width)
    values[ids == spec.padding] = 0
    return values


def save_rows(table: Table) -> dict[str, torch.Tensor]:
    """One worker alone may ask."""
    home, width = table.home, table.spec.width
    ids = _list_ids(table, width)
    read = home.table.read if home else lambda some: read_without_home(table, some)
    return {"weight": _gather(ids, width, read), **_named_ids(table, ids)}


def load_rows(table: Table, weight: object, ids: object) -> None:
    """Collective, once the table has a home. Raises ValueError, and then has changed nothing."""
    spec = table.spec
    listed = None if ids is None else _checked_ids(table, ids)
    values = _checked_values(table, "weight", weight, listed, spec.width)
    if spec.rows is None:
        listed = np.arange(len(values)) if listed is None else listed
        order = np.argsort(listed)
        order = order[listed[order] != spec.padding]
        listed, values = listed[order], values[order]
    if (home := table.home) is None:
        table.loaded = listed, values.copy() if listed is None else values
        return
    with _writing(table, home) as writes:
        if writes and listed is None:
            home.table.write(None, values)
        elif writes and listed is not None:
            # As in PyTorch, the optimizer's state stays, so it may be loaded first.
            state = _read_state(table, home, listed)
            home.table.restart(spec.first)
            home.table.write(listed, values)
            if state["step"] > 0:
                write_state(table, home, state)


def save_state(table: Table) -> dict[str, Any]:
    """Of the table's optimizer. One worker alone may ask."""
    rule, home = table.rule, table.home
    if home is None or _count_steps(table, home) == 0:
        return {"optimizer": rule.name, "step": 0, **(table.loaded_state or {}), "lr": rule.lr}
    ids = _list_ids(table, len(rule.state_names) * rule.state_width(table.spec.width))
    return {**_read_state(table, home, ids), "lr": rule.lr}


def checked_state(table: Table, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError unless `load_state` can take the result."""
    rule = table.rule
    state = {"optimizer": saved["optimizer"], "step": int(saved["step"]), "lr": float(saved["lr"])}
    if state["optimizer"] != rule.name:
        raise ValueError(
            f"table '{table.name}' has the optimizer {rule.name}, and the state is "
            f"{state['optimizer']}'s"
        )
    if state["step"] > 0:
        ids = _checked_ids(table, saved.get("ids")) if table.spec.rows is None else None
        width = rule.state_width(table.spec.width)
        for name in rule.state_names:
            state[name] = torch.from_numpy(
                _checked_values(table, name, saved.get(name), ids, width)
            )
        state |= {} if ids is None else _named_ids(table, ids)
    return state


def load_state(table: Table, state: dict[str, Any]) -> None:
    """Collective, once the table has a home."""
    if (home := table.home) is None:
        table.loaded_state = {n: v.clone() if torch.is_tensor(v) else v for n, v in state.items()}
        return
    with _writing(table, home) as writes:
        if writes and state["step"] > 0:
            write_state(table, home, state)
        elif writes and _count_steps(table, home) > 0:
            _reset_state(table, home)


def write_state(table: Table, home: Home, state: Mapping[str, Any]) -> None:
    for index, name in enumerate(table.rule.state_names):
        values = state[name].numpy()
        ids = state["ids"].numpy() if "ids" in state else np.arange(len(values))
        home.table.write_state(index, ids, values, table.rule.scaled(), state["step"])


def is_restored_later(home: Home) -> bool:
    """Whether the rows are the checkpoint's or the job's, whatever the script does at this point.

    Its dense weights are restored when its loop begins, but a table's were when it was declared.
    """
    if home.store.resumed is None and not home.store.joined_late:
        return False
    return home.job is None or home.job.loop is None or home.job.loop.restores_later


@contextmanager
def _writing(table: Table, home: Home) -> Iterator[bool]:
    """Yields whether this worker writes. No other reads meanwhile."""
    if is_restored_later(home):
        yield False
        return
    table.prefetched.clear()
    loaders = Loaders.of(home.store)
    loaders.gather(table.name)
    yield Members(home.store).is_first
    loaders.part(table.name)


def _count_steps(table: Table, home: Home) -> int:
    if not table.rule.state_names:
        return 0
    return home.table.read_state(0, np.zeros(1, np.int64), table.rule.scaled())[1]


def _read_state(table: Table, home: Home, ids: Ids | range) -> dict[str, Any]:
    rule, steps = table.rule, _count_steps(table, home)
    state = {"optimizer": rule.name, "step": steps, **_named_ids(table, ids)}
    for index, name in enumerate(rule.state_names if steps > 0 else ()):

        def read(some: Ids, index: int = index) -> Values:
            return home.table.read_state(index, some, rule.scaled())[0]

        state[name] = _gather(ids, rule.state_width(table.spec.width), read)
    return state


def _reset_state(table: Table, home: Home) -> None:
    optimizer, width = table.rule.scaled(), table.rule.state_width(table.spec.width)
    # Even with no rows, a write sets the count of steps.
    for ids in itertools.chain([np.empty(0, np.int64)], (ids for ids, _ in home.table.scan())):
        first = np.full((len(ids), width), optimizer.initial_accumulator, np.float32)
        for index in range(len(table.rule.state_names)):
            home.table.write_state(index, ids, first, optimizer, 0)


def _list_ids(table: Table, width: int) -> Ids | range:
    """Raises unless this host has room for so many values of each row."""
    rows, home = table.spec.rows, table.home
    if rows is not None:
        _require_room(table, rows, 4 * width)
        return range(rows)
    none = np.empty(0, np.int64)
    if home is None:
        return none if table.loaded is None else np.array(table.loaded[0])
    _require_room(table, home.table.count(), 4 * width + 16)
    ids = np.concatenate([none, *(some for some, _ in home.table.scan())])
    ids.sort()
    return ids


def _require_room(table: Table, rows: int, row_bytes: int) -> None:
    if rows * row_bytes > (free := host_memory()[2]):
        raise UsageError(
            f"state_dict() needs {rows * row_bytes / 1e9:,.1f} GB for the {rows:,} rows of table "
            f"'{table.name}', and this host has {free / 1e9:,.1f} GB free.\n  Leave the table to "
            "the job's model.safetensors and to a tracked script's checkpoints, which come from "
            "the servers."
        )


def _named_ids(table: Table, ids: Ids | range) -> dict[str, torch.Tensor]:
    return {"ids": torch.from_numpy(np.asarray(ids))} if table.spec.rows is None else {}


def _gather(ids: Ids | range, width: int, read: Callable[[Ids], Values]) -> torch.Tensor:
    values = np.empty((len(ids), width), np.float32)
    count = max(_PIECE_BYTES // (4 * width + 8), 1)
    for first in range(0, len(ids), count):
        some = ids[first : first + count]
        listed = np.arange(some.start, some.stop) if isinstance(some, range) else some
        values[first : first + count] = read(listed)
    return torch.from_numpy(values)


def _checked_ids(table: Table, ids: object) -> Ids:
    if not isinstance(ids, torch.Tensor) or ids.dim() != 1 or ids.dtype != torch.int64:
        raise ValueError(f"the `ids` of table '{table.name}' must be a vector of int64")
    listed: Ids = ids.cpu().contiguous().numpy()
    if len(np.unique(listed)) != len(listed):
        raise ValueError(f"the `ids` of table '{table.name}' name a row twice")
    return listed


def _checked_values(table: Table, name: str, given: object, ids: Ids | None, width: int) -> Values:
    rows = table.spec.rows if ids is None else len(ids)
    shape = tuple(given.shape) if isinstance(given, torch.Tensor) else ()
    fits = len(shape) == 2 and shape[1] == width and rows in (None, shape[0])
    if not isinstance(given, torch.Tensor) or not fits:
        raise ValueError(
            f"`{name}` of table '{table.name}' must have the shape "
            f"({'any' if rows is None else rows}, {width}), not {shape}"
        )
    values = given.detach().to("cpu", torch.float32).contiguous()
    if values.numel() > 0 and not torch.stack(values.aminmax()).isfinite().all():
        raise ValueError(f"`{name}` of table '{table.name}' has a NaN or an infinity")
    return values.numpy()
