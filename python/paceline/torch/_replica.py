"""One model, of which every worker has a copy."""

from collections.abc import Iterable

import torch
from torch import nn

from paceline.kvstore import KVStore, UsageError
from paceline.torch._averaging import Averaging
from paceline.torch._buffers import Buffers
from paceline.torch._keys import KeyNames
from paceline.torch._model_file import ModelFile


def check_model(model: nn.Module) -> None:
    """Raises unless the model can be trained through a store."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise UsageError(
                "the model is wrapped in DistributedDataParallel, which DistributedOptimizer "
                "replaces.\n  Pass the model itself."
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, nn.parameter.UninitializedTensorMixin) or tensor.is_meta:
            raise UsageError(
                f"'{name}' has no values yet.\n  Load the model, or run a lazy one once, first."
            )
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float64 or parameter.is_complex():
            raise UsageError(
                f"'{name}' is {parameter.dtype}, and the store holds float32.\n"
                "  Use float32, bfloat16 or float16 parameters."
            )
        if not (parameter.is_cpu or parameter.is_cuda):
            raise UsageError(f"'{name}' is on {parameter.device}; use a CPU or a CUDA device")


class Replica:
    """What the optimizers of one model have in common. All its calls are collective."""

    def __init__(self, store: KVStore, names: KeyNames, prefix: str, model: nn.Module) -> None:
        self.model = model
        self.file = ModelFile(store, prefix, model)
        self.file.receive_parameters()
        self.averaging: Averaging | None = None  # while the workers update, if there are several
        self.on_servers: set[int] = set()  # the ids of the parameters that servers update
        self.optimizers = 0
        self._store = store
        self._names = names
        self._parameters = [(prefix + name, tensor) for name, tensor in model.named_parameters()]
        self._names_by_id = {id(tensor): name for name, tensor in self._parameters}
        self._buffers: Buffers | None = None
        self._update = ""  # where its optimizers do it

    def parameter_ids(self) -> set[int]:
        return set(self._names_by_id)

    def name_of(self, parameter: torch.Tensor) -> str:
        return self._names_by_id[id(parameter)]

    def buffers(self) -> Buffers:
        """The first call also gives this worker those of worker 0."""
        if self._buffers is None:
            self._buffers = Buffers(self._store, self._names, self.model)
            # Async mode has no rounds, so the others must not ask before worker 0 has sent.
            if self._store.is_async and self._store.rank > 0:
                self._store.barrier()
            self._buffers.start()
            self._buffers.finish()
            if self._store.is_async and self._store.rank == 0:
                self._store.barrier()
        return self._buffers

    def require_free(self, parameters: Iterable[torch.Tensor]) -> None:
        """The servers keep one copy of a parameter's weights for each optimizer of it."""
        for parameter in parameters:
            if id(parameter) in self.on_servers:
                raise UsageError(
                    f"another DistributedOptimizer updates '{self.name_of(parameter)}' on the "
                    "servers.\n  Call its close() first."
                )

    def add_optimizer(self, update: str, optimizer: torch.optim.Optimizer) -> None:
        if self.optimizers > 0 and update != self._update:
            raise UsageError(
                f"another DistributedOptimizer updates this model on the {self._update}.\n"
                "  Give both the same `update`, or close() the other."
            )
        for group in optimizer.param_groups:
            self.require_free(group["params"])
        if self.optimizers == 0 and self._update:
            self._broadcast_weights()
        if self.optimizers == 0 and update == "workers" and self._store.num_workers > 1:
            self.averaging = Averaging(self._store, self._names, self._parameters)
        self._update = update
        self.optimizers += 1

    def remove_optimizer(self) -> None:
        self.optimizers -= 1
        if self.optimizers == 0 and self.averaging is not None:
            self.averaging.close()
            self.averaging = None

    def _broadcast_weights(self) -> None:
        """Without an optimizer, the copies may have drifted apart."""
        self._store.barrier()
        if self._store.rank == 0:
            self.file.save()
        self._store.barrier()
        self.file.receive_parameters()
