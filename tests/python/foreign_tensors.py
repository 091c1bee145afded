"""Tensors of a made-up library, which speak only DLPack, in either version."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64
from ctypes import c_void_p as Address
from typing import Any

CPU, CUDA, PINNED, METAL = 1, 2, 3, 8
FLOAT32, FLOAT16, BFLOAT16, INT32 = (2, 32), (2, 16), (4, 16), (0, 32)
READ_ONLY, COPIED = 1, 2


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", Address),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Old(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", Address), ("deleter", Address))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", Address),
        ("deleter", Address),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_Destructor = ctypes.PYFUNCTYPE(None, Address)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, Address, c_char_p, _Destructor)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_OLD, _VERSIONED = b"dltensor", b"dltensor_versioned"
_exported: dict[int, "Foreign"] = {}  # by the capsule's address
_release = _Destructor(lambda capsule: _exported.pop(capsule) and None)


class Foreign:
    """Describes memory at `address`. With version 0 it knows nothing of versions."""

    def __init__(
        self,
        address: int,
        shape: Sequence[int],
        *,
        dtype: tuple[int, int] = FLOAT32,
        strides: Sequence[int] | None = None,
        offset: int = 0,
        device: tuple[int, int] = (CPU, 0),
        version: int = 1,
        flags: int = 0,
    ) -> None:
        self.address, self.device, self.version = address, device, version
        sides = c_int64 * len(shape)
        steps = None if strides is None else sides(*strides)
        tensor = _Tensor(address, *device, len(shape), *dtype, 1, sides(*shape), steps, offset)
        self.managed = (
            _Versioned(version, 0, None, None, flags, tensor) if version else _Old(tensor)
        )

    @property
    def exports(self) -> int:
        """Its capsules that are alive."""
        return sum(tensor is self for tensor in _exported.values())

    def hand_over(self, stream: int | None) -> None:
        assert stream is None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, *, stream: int | None = None, **newer: Any) -> Any:
        if newer and not self.version:
            raise TypeError(f"unexpected keywords {list(newer)}")
        self.hand_over(stream)
        name = _VERSIONED if self.version else _OLD
        capsule = _new_capsule(ctypes.addressof(self.managed), name, _release)
        _exported[id(capsule)] = self
        return capsule
