"""Brings rows to a forward pass, also ahead of it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from paceline.kvstore import KVStore
from paceline.torch._tables import contents
from paceline.torch._tables._private import is_within_autograd_function
from paceline.torch._tables.gradients import Ids, Values
from paceline.torch._tables.placement import place_for_plain_script
from paceline.torch._tables.prefetched import Batch
from paceline.torch._tables.table import Home, Table

_MOST_STEPS_AHEAD = 3


class Found(NamedTuple):
    """The distinct rows, as a small table."""

    ids: Ids
    values: Values
    positions: Ids  # in place of the ids that were asked for, but flat
    padding: int | None  # in place of padding_idx


class Wanted(NamedTuple):
    table: Table
    is_training: bool  # its module's mode
    ids: Iterable[torch.Tensor]


class _Request(NamedTuple):
    table: Table
    home: Home
    ids: list[bytes]
    training: bool


def look_up(table: Table, ids: torch.Tensor, is_training: bool) -> Found:
    flat, learns = _on_host(table, ids), _learns(table)
    if learns:
        table.awaits_step = True
        table.gradients.forget_unkept()
        if table.home is None and is_training:  # one worker may evaluate alone
            place_for_plain_script([table])
    if (home := table.home) is None:
        distinct, positions = np.unique(flat, return_inverse=True)
        values = contents.read_without_home(table, distinct)
    else:
        training = learns and is_training
        started = table.prefetched.take(flat.tobytes(), training) if table.prefetched else None
        started = started or home.store.look_up([(home.table, flat)], training=training)[0]
        distinct, positions, values = started.ids, started.positions, started.wait()
    padding = None
    if table.spec.padding is not None and len(at := np.flatnonzero(distinct == table.spec.padding)):
        padding = int(at[0])
        if table.spec.rows is None:  # where a row of zeros could be evicted
            values[padding] = 0
    return Found(distinct, values, positions, padding)


def start(wanted: Iterable[Wanted]) -> None:
    """Those that are under way already are left out, as are tables that have no home yet."""
    requests, ahead = [], False
    for table, is_training, tensors in wanted:
        learns = _learns(table)
        training = learns and is_training
        asked = (_on_host(table, each).tobytes() for each in tensors)
        new = [each for each in asked if not table.prefetched.has(each, training)]
        if new and table.home is not None:
            requests.append(_Request(table, table.home, new, training))
            # A batch that is in use, or will be first, leads to a step.
            ahead = ahead or (learns and (table.awaits_step or bool(table.prefetched)))
    _send(requests, ahead, _MOST_STEPS_AHEAD if ahead else int(torch.is_grad_enabled()))


def after_push(tables: Iterable[Table]) -> None:
    """Starts again, once, what was for the next step but was taken for this one's."""
    requests = [
        _Request(table, table.home, [ids for ids, _ in batch.look_ups], batch.training)
        for table in tables
        if table.prefetched and table.home is not None
        for batch in table.prefetched.end_step()
    ]
    _send(requests, ahead=False, steps=0)


def _send(requests: list[_Request], ahead: bool, steps: int) -> None:
    calls: defaultdict[tuple[KVStore, bool], list[_Request]] = defaultdict(list)
    for request in requests:
        calls[request.home.store, request.training].append(request)
    for (store, training), call in calls.items():
        listed = [(r.home.table, np.frombuffer(ids, np.int64)) for r in call for ids in r.ids]
        started = iter(store.look_up(listed, training=training, ahead=ahead))
        for request in call:
            look_ups = [(ids, next(started)) for ids in request.ids]
            request.table.prefetched.add(Batch(look_ups, training, ahead, steps))


def _learns(table: Table) -> bool:
    return table.handle.requires_grad and (torch.is_grad_enabled() or is_within_autograd_function())


def _on_host(table: Table, ids: torch.Tensor) -> Ids:
    is_plain = isinstance(ids, torch.Tensor) and not ids.is_nested
    if not is_plain or ids.dtype not in (torch.int64, torch.int32):
        given = (
            ids.dtype if is_plain else f"a {'nested ' * torch.is_tensor(ids)}{type(ids).__name__}"
        )
        raise TypeError(f"table '{table.name}' takes a tensor of int64 or int32 ids, not {given}")
    return np.ascontiguousarray(ids.cpu().numpy(), np.int64).ravel()
