"""Attaches Paceline to a PyTorch script that knows nothing of it.

The launcher puts this folder first on a worker's PYTHONPATH, so every Python that the worker starts
runs this file, whatever its version and packages. It takes the folder off the path again, which
keeps it from the script's child processes, and imports nothing until the script has made an
optimizer or a DistributedDataParallel. The rest is in `paceline.torch._attach`.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than Python does to start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))


class _Script:
    """Hands what the script makes to the package, which it imports for the first of them."""

    def __init__(self) -> None:
        self._process = os.getpid()
        self._variables = dict(os.environ)  # the launcher's, before the script changes any
        self._attachment: Any = None
        self._tried = False

    def watch(self, torch: Any) -> None:
        wrapper = torch.nn.parallel.DistributedDataParallel
        for maker in ("__init__", "__setstate__"):
            self._after(wrapper, maker, lambda made: self._attachment.add_wrapper(made))
            self._seal_before(wrapper, maker)
        self._after(
            torch.optim.Optimizer, "__init__", lambda made: self._attachment.add_optimizer(made)
        )

    def _seal_before(self, owner: type, name: str) -> None:
        """A new wrapper sends the first rank's weights to the others."""
        import functools

        method = getattr(owner, name)

        @functools.wraps(method)
        def sealing(made: Any, *arguments: Any, **keywords: Any) -> None:
            if os.getpid() == self._process and self._load():
                from paceline.torch._attach import sealed_group

                sealed_group.install(self._variables)
            method(made, *arguments, **keywords)

        if self._variables.get("LOCAL_WORLD_SIZE") != self._variables.get("WORLD_SIZE"):
            setattr(owner, name, sealing)

    def _after(self, owner: type, name: str, tell: Callable[[Any], None]) -> None:
        import functools

        method = getattr(owner, name)
        compiler = getattr(sys.modules["torch"], "compiler", None)
        is_compiling = getattr(compiler, "is_compiling", bool)

        @functools.wraps(method)
        def watched(made: Any, *arguments: Any, **keywords: Any) -> None:
            method(made, *arguments, **keywords)
            if not is_compiling() and os.getpid() == self._process and self._load():
                tell(made)

        setattr(owner, name, watched)

    def _load(self) -> bool:
        if not self._tried:
            self._tried = True
            uses_paceline = "paceline.kvstore" in sys.modules
            try:
                from paceline.torch._attach import attach

                self._attachment = attach(self._variables, uses_paceline)
            except Exception as error:
                if self._variables.get("RANK") == "0":
                    sys.stderr.write(
                        f"warning: {sys.executable} cannot load Paceline's package: {error}\n"
                        "  The script runs as under torchrun, and the job counts no steps. Install "
                        "the package for this Python to get the exchange and the report.\n"
                    )
        return self._attachment is not None


class _AfterImport:
    """A finder that finds nothing itself, and calls back once a module has been imported."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                sys.meta_path.remove(self)
                del loader.exec_module
                self._callback(module)

        loader.exec_module = exec_module


def _leave_the_path() -> None:
    def is_other(entry: str) -> bool:
        return os.path.abspath(entry) != _FOLDER

    sys.path[:] = filter(is_other, sys.path)
    rest = list(filter(is_other, os.environ.pop("PYTHONPATH", _FOLDER).split(os.pathsep)))
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)


def _run_hidden_sitecustomize() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


_leave_the_path()
if "torch" in sys.modules:
    _Script().watch(sys.modules["torch"])
else:
    sys.meta_path.insert(0, _AfterImport("torch", _Script().watch))
_run_hidden_sitecustomize()
