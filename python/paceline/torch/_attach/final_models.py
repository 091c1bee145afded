"""Remembers the models for model.safetensors, without keeping them on a GPU."""

import contextlib
import weakref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.kvstore import KVStore
from paceline.torch._model_file import ModelState, prefix_of, save_models


class _Record:
    """Has a model's `state_dict`, also if the script drops the model before it exits."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.model = weakref.ref(ddp.module)
        self._last_state: ModelState | None = None
        self.unwrapping = weakref.finalize(ddp, self._copy_to_host, ddp.module)
        self.unwrapping.atexit = False

    def state(self) -> ModelState:
        if (model := self.model()) is not None:
            return ModelState.of(model)
        if self._last_state is None:
            raise RuntimeError("the model's state_dict() failed when the script dropped it")
        return self._last_state

    def _copy_to_host(self, model: nn.Module) -> None:
        with contextlib.suppress(Exception):
            values, may_be_nonfinite, tables = ModelState.of(model)
            on_host = {k: v.cpu() for k, v in values.items() if isinstance(v, torch.Tensor)}
            self._last_state = ModelState(on_host, may_be_nonfinite, tables)


class FinalModels:
    """Those that were still wrapped when the last one began to train."""

    def __init__(self) -> None:
        self._records: list[_Record] = []

    def add(self, ddp: DistributedDataParallel) -> None:
        for record in self._records:
            if record.model() is ddp.module:
                record.unwrapping.detach()
        self._records = [*(each for each in self._records if each.unwrapping.alive), _Record(ddp)]

    def save(self, store: KVStore) -> None:
        """The script has not asked for the file, so it does not fail for lack of one."""
        try:
            if models := {prefix_of(n): each.state() for n, each in enumerate(self._records)}:
                save_models(store, models)
        except Exception as error:
            store.warn(f"model.safetensors could not be written: {error}")
