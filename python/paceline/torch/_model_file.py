"""Writes the models' `state_dict` to model.safetensors, as it is."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from paceline.kvstore import KVStore, ModelTensor, UsageError
from paceline.torch._packet import bytes_of, is_plain, type_name
from paceline.torch._tables import contents
from paceline.torch._tables.table import Table, dense_only, tables_by_prefix

SAFETENSORS_TYPES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}


def _has_nan(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or not is_plain(value):
        return False
    return value.is_floating_point() and value.element_size() > 1 and bool(value.isnan().any())


class ModelState(NamedTuple):
    values: Mapping[str, Any]  # its `state_dict`, without the tables, which the servers give
    may_be_nonfinite: set[str]
    tables: Mapping[str, Table]  # by their prefixes in the `state_dict`

    @staticmethod
    def of(model: nn.Module) -> "ModelState":
        """What is not trained may be infinite, as a mask is. In a buffer, a NaN may stand for
        "no value yet". Running statistics count as trained."""
        with dense_only():
            values = model.state_dict()
        buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        trained = {n for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad}
        trained |= {name for name in values if name.endswith(("running_mean", "running_var"))}
        untrained = values.keys() - trained
        may_be_nonfinite = {n for n in untrained if n in buffers or not _has_nan(values[n])}
        return ModelState(values, may_be_nonfinite, tables_by_prefix(model))


def prefix_of(number: int) -> str:
    """Of the names of a script's models, which count from 0."""
    return f"model{number}." if number else ""


def save_models(store: KVStore, models: Mapping[str, ModelState]) -> None:
    """By one worker alone. The models are listed by the prefix that their names get."""
    tensors = []
    tables: dict[str, str] = {}
    for prefix, (values, may_be_nonfinite, its_tables) in models.items():
        held = dict(values)
        for path, table in its_tables.items():
            if table.home is not None and table.home.store is store:
                tables[prefix + path] = table.name
            else:
                held |= _rows_outside_job(store, prefix, path, table)
        for name, value in held.items():
            if not isinstance(value, torch.Tensor):
                continue
            if is_plain(value) and (dtype := SAFETENSORS_TYPES.get(type_name(value))):
                shape, data = tuple(value.shape), partial(bytes_of, value)
                tensors.append(
                    ModelTensor(prefix + name, dtype, shape, data, name in may_be_nonfinite)
                )
            else:
                store.warn(
                    f"model.safetensors lacks '{prefix}{name}', which is no dense array of a type "
                    "that the format has. Save it with torch.save in the script."
                )
    store.save_model(tensors, tables)


def _rows_outside_job(store: KVStore, prefix: str, path: str, table: Table) -> dict[str, Any]:
    """Of a table that has never reached the servers, such as a frozen one that came late."""
    try:
        return {path + name: rows for name, rows in contents.save_rows(table).items()}
    except UsageError as error:
        reason = str(error).partition("\n")[0]
        store.warn(f"model.safetensors lacks '{prefix}{path}weight', which no server has: {reason}")
        return {}
