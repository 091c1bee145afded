"""Nested state as a safetensors file, whose metadata has all but the arrays. Nothing is pickled.

Tensors are named by their path, so the file of a flat `state_dict` is an ordinary one.
"""

import json
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.kvstore import UsageError
from paceline.torch._model_file import SAFETENSORS_TYPES
from paceline.torch._packet import is_plain, type_name
from paceline.torch._private import entries_of

Bytes = NDArray[np.uint8]

_PLAIN = {type(None), bool, int, float, str}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Archive:
    """It refers to the tensors of `state`, which must not change until they have been read."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        tree = json.dumps(self._encode(state, ""))
        # The largest elements first, so that all are aligned.
        self._tensors = dict(sorted(self._tensors.items(), key=lambda each: -each[1].itemsize))
        header: dict[str, Any] = {"__metadata__": {"format": "pt", "paceline": tree}}
        end = 0
        for name, tensor in self._tensors.items():
            dtype = SAFETENSORS_TYPES.get(type_name(tensor))
            start, end = end, end + tensor.nbytes
            shape = tensor.shape if dtype else [tensor.nbytes]
            header[name] = {"dtype": dtype or "U8", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._header = len(text).to_bytes(8, "little") + text
        self.size = len(self._header) + end

    def pieces(self) -> Iterator[Bytes]:
        yield np.frombuffer(self._header, np.uint8)
        for tensor in self._tensors.values():
            if tensor.numel() > 0:
                yield _bytes_of(tensor.detach().resolve_conj().resolve_neg().contiguous().cpu())

    def whole(self) -> Bytes:
        return np.concatenate(list(self.pieces()))

    def _encode(self, value: Any, path: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path)
        if isinstance(value, Mapping):
            lead = path and f"{path}."
            pairs = [
                [self._encode(k, path), self._encode(v, f"{lead}{k}")] for k, v in value.items()
            ]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self._encode(item, f"{path}.{number}") for number, item in enumerate(value)]
            if isinstance(value, deque):
                return {"deque": [items, value.maxlen]}
            kind = next((name for name, of in _COLLECTIONS.items() if isinstance(value, of)), None)
            return {kind: items} if kind else items
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            raw = self._add(_tensor_of(value.tobytes()), path)
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [raw, value.dtype.str, value.shape]}
        if isinstance(value, bytes):
            return {"bytes": self._add(_tensor_of(value), path)}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        raise _refusal(path, f"a {type(value).__name__}")

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if tensor.layout == torch.sparse_coo:
            # Coalescing would change the order in which later sums are made.
            parts = [*entries_of(tensor.detach()), tensor.shape, tensor.is_coalesced()]
            return {"sparse": self._encode(parts, path)}
        if not is_plain(tensor):
            raise _refusal(path, "a quantized, sharded or compressed tensor")
        # Fused optimizers rely on their state having its parameter's memory format.
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        name = self._add(tensor, path)
        return {"tensor": [name, type_name(tensor), tensor.shape, dense.stride(), tensor.is_cuda]}

    def _add(self, tensor: torch.Tensor, name: str) -> str:
        while name in self._tensors or name == "__metadata__":
            name += "'"
        self._tensors[name] = tensor
        return name


def unpack(data: Bytes, to_gpu: bool = True) -> Any:
    """The state, in memory of its own. With `to_gpu`, what came from a GPU goes to the current."""
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())

    def raw(name: str) -> Bytes:
        first, end = header[name]["data_offsets"]
        return data[start + first : start + end]

    def tensor_of(name: str, dtype: str, shape: Any, stride: Any, on_gpu: bool) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=_dtype_named(dtype), device="cpu")
        if tensor.numel() > 0:
            _bytes_of(tensor)[:] = raw(name)
        device = "cuda" if on_gpu and to_gpu and torch.cuda.is_available() else "cpu"
        if device == "cpu" and list(tensor.stride()) == stride:
            return tensor
        return tensor.new_empty_strided(shape, stride, device=device).copy_(tensor)

    def decode(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(decode, node))
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        match kind:
            case "tensor":
                return tensor_of(*body)
            case "sparse":
                indices, values, shape, *flag = decode(body)
                return torch.sparse_coo_tensor(
                    indices, values, shape, check_invariants=True, is_coalesced=all(flag)
                )
            case "dict" | "counter":
                pairs = {decode(key): decode(value) for key, value in body}
                return Counter(pairs) if kind == "counter" else pairs
            case "deque":
                return deque(*decode(body))
            case "array" | "scalar":
                array = np.frombuffer(raw(body[0]), body[1]).reshape(body[2]).copy()
                return array if kind == "array" else array[()]
            case "bytes":
                return raw(body).tobytes()
            case "dtype":
                return _dtype_named(body)
            case "device":
                return torch.device(body)
        return _COLLECTIONS[kind](decode(body))

    return decode(json.loads(header["__metadata__"]["paceline"]))


def _bytes_of(contiguous: torch.Tensor) -> Bytes:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8).numpy()


def _tensor_of(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))


def _dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"the saved state has a tensor of {name}, which this PyTorch lacks")
    return dtype


def _refusal(path: str, what: str) -> UsageError:
    return UsageError(
        f"'{path}' is {what}, which a checkpoint cannot hold.\n  A state_dict may have tensors, "
        "NumPy arrays, numbers, strings and bytes, in dicts, lists, tuples and sets."
    )
