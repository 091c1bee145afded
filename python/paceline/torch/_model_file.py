"""The keys that become model.safetensors, and that give all workers the same first weights."""

import torch
from torch import nn

from paceline.kvstore import KeyInit, KVStore


class ModelFile:
    """Has a key for each tensor in a model's `state_dict`, under that name after `prefix`."""

    def __init__(self, store: KVStore, prefix: str, model: nn.Module) -> None:
        """Collective. The keys get worker 0's values."""
        self._store = store
        self._prefix = prefix
        self._model = model
        self._shapes: dict[str, torch.Size] = {}
        self._counters: set[str] = set()
        keys = []
        tensors = self._tensors()
        for name, tensor in tensors.items():
            if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_quantized:
                if store.rank == 0:
                    self._warn(f"lacks '{name}', which is not a dense array of real numbers")
                continue
            self._shapes[name] = tensor.shape
            if tensor.dim() == 0 and tensor.dtype == torch.int64:
                self._counters.add(name)
                counter = prefix + name
                keys.append(
                    KeyInit(self._key(name), _floats(tensor), counter_name=counter, saved=False)
                )
            else:
                keys.append(KeyInit(self._key(name), _floats(tensor)))
        listed = {id(tensor): name for name, tensor in tensors.items()}
        # Parameters, each after the key that has its values.
        self._listed: list[tuple[str, nn.Parameter]] = []
        self._unlisted: list[tuple[str, nn.Parameter]] = []
        for name, parameter in model.named_parameters():
            if id(parameter) not in listed:
                # A model's own state_dict may leave it out, or have a converted copy.
                self._unlisted.append((f"{prefix}{name} (parameter)", parameter))
            elif listed[id(parameter)] in self._shapes:
                self._listed.append((self._key(listed[id(parameter)]), parameter))
        keys += [KeyInit(key, _floats(each), saved=False) for key, each in self._unlisted]
        store.init_keys(keys)

    def receive_parameters(self) -> None:
        """Sets the model's parameters from the keys."""
        if self._store.rank == 0:
            return
        for key, parameter in (*self._listed, *self._unlisted):
            values = torch.empty(parameter.shape, dtype=torch.float32, device="cpu")
            self._store.inspect(key, "values", values).wait()
            parameter.detach().copy_(values)

    def save(self) -> None:
        """Sets the keys from this worker's model. It waits for no other worker."""
        tensors = self._tensors()
        for name, shape in self._shapes.items():
            tensor = tensors.get(name)
            if tensor is None or tensor.shape != shape:
                self._warn(f"has the first values of '{name}', which was resized or removed")
                continue
            count = int(tensor) % 2**64 if name in self._counters else None
            self._store.overwrite(self._key(name), "values", _floats(tensor), updates=count).wait()
        for key, parameter in self._unlisted:
            self._store.overwrite(key, "values", _floats(parameter)).wait()

    def _key(self, name: str) -> str:
        return self._prefix + name + (" (count)" if name in self._counters else "")

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def _warn(self, text: str) -> None:
        self._store.warn(f"model.safetensors {text}")


def _floats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", torch.float32).contiguous()
