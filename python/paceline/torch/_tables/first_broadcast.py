"""Gives all ranks the first one's rows when a DDP wrapper is made, as that does with parameters.

The tables cannot go to the servers yet, since a DistributedOptimizer may follow and choose a store.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

from paceline.torch._tables._private import broadcast_as_ddp
from paceline.torch._tables.table import Table, tables_among

_PIECE = 1 << 22  # numbers, which may have to pass through a GPU


def watch_new_wrappers() -> None:
    plain = DistributedDataParallel.__init__
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def make(wrapper: DistributedDataParallel, /, *arguments: Any, **options: Any) -> None:
        plain(wrapper, *arguments, **options)
        if not signature.bind(wrapper, *arguments, **options).arguments.get("init_sync", True):
            return
        named = wrapper.module.named_parameters()
        for table in tables_among(p for n, p in named if n not in wrapper.parameters_to_ignore):
            if table.home is None:
                _share(table, wrapper.process_group)

    DistributedDataParallel.__init__ = make  # type: ignore[method-assign, assignment]


def _share(table: Table, group: Any) -> None:
    spec, device = table.spec, table.handle.device
    outline = np.array([spec.first.seed, -1 if table.loaded is None else len(table.loaded[1])])
    _broadcast(outline, group, device)
    seed, count = outline.tolist()
    if group.rank() > 0:
        table.spec, table.loaded = replace(spec, first=replace(spec.first, seed=seed)), None
        if count >= 0:
            ids = np.empty(count, np.int64) if spec.rows is None else None
            table.loaded = ids, np.empty((count, spec.width), np.float32)
    for array in table.loaded or ():
        if array is not None:
            _broadcast(array, group, device)


def _broadcast(array: NDArray[Any], group: Any, device: torch.device) -> None:
    for piece in torch.from_numpy(array).view(-1).split(_PIECE) if array.size else ():
        broadcast_as_ddp(group, carried := piece.to(device))
        piece.copy_(carried)
