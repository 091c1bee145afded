"""Parameter-server training. See `paceline.kvstore`, and `paceline.torch` for PyTorch models."""

# This loads Python's own libcrypto. Were the native module first, it might load an older one under
# that name, with which `import ssl` would fail.
import hashlib  # noqa: F401
import os
from importlib import import_module
from typing import TYPE_CHECKING

from paceline import _secret

__all__ = [
    "CannotResume",
    "Error",
    "JobOver",
    "JobStopped",
    "UsageError",
    "__version__",
    "kvstore",
]

# A script takes GPU number LOCAL_RANK among all of its host's. With this variable, the native
# module would hide the other workers' as it is loaded.
_own_gpus = os.environ.pop("PACELINE_OWN_GPUS", None)
_given_secret_file = os.environ.get(_secret.FILE_VARIABLE, "")
_given_secret = _secret.hide()

if TYPE_CHECKING:
    from paceline import kvstore
    from paceline._native import CannotResume, Error, JobOver, JobStopped, UsageError, __version__
else:
    # The `paceline` command passes through here, and needs neither NumPy nor the module.
    def __getattr__(name):
        if name in ("kvstore", "torch"):
            return import_module(f"paceline.{name}")
        if name in __all__:
            return getattr(import_module("paceline._native"), name)
        raise AttributeError(f"module 'paceline' has no attribute '{name}'")
