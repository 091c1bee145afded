"""What a worker has of one table, and the empty parameter by which PyTorch's calls find it."""

import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline import kvstore
from paceline.kvstore import FirstRows, KVStore, UsageError
from paceline.torch._backward import on_gradient
from paceline.torch._private import uncompiled
from paceline.torch._tables.gradients import Ids, RowGradients, Values
from paceline.torch._tables.prefetched import Prefetched
from paceline.torch._tables.rule import Rule

if TYPE_CHECKING:
    from paceline.torch._job import Job
    from paceline.torch._tables.steps import TableSteps

living: weakref.WeakSet["Table"] = weakref.WeakSet()
_numbers = itertools.count()
_dense_only = ContextVar("dense_only", default=False)  # another thread may be saving the model


@dataclass(frozen=True)
class Spec:
    rows: int | None  # None: it grows
    width: int
    padding: int | None
    first: FirstRows
    admit_after: int
    memory_limit: int


@dataclass(frozen=True)
class Home:
    """Where a table's rows are."""

    store: KVStore
    table: kvstore.Table
    job: "Job | None"  # None: a script with no launcher and a plain optimizer


class Handle(nn.Parameter):
    """Takes a table into optimizers, and has its device, its type and its `requires_grad`.

    Its `.grad` is always None, so optimizers, clipping and the exchange of gradients pass it by.
    """

    table: "Table"

    @property
    def grad(self) -> None:
        return None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is None:
            self.table.gradients.clear()
        elif self.table.gradients.has_unkept:
            raise UsageError(
                f"the gradient of table '{self.table.name}' is no tensor, so it cannot come from "
                "torch.autograd.grad and be assigned.\n  Train the table with backward()."
            )

    def __reduce_ex__(self, _: object) -> NoReturn:
        self.table.refuse_copy()

    def __deepcopy__(self, _: object) -> NoReturn:
        self.table.refuse_copy()


class Table:
    """Until it has a home, its rows are its first rows, or those that the script has loaded."""

    handle: Handle
    most_passes: ClassVar[int] = 8  # without a step, before it is doubted that one will come

    def __init__(self, spec: Spec, rule: Rule, like: torch.Tensor) -> None:
        self.number = next(_numbers)
        self.spec = spec
        self.rule = rule
        self.home: Home | None = None
        self.loaded: tuple[Ids | None, Values] | None = None  # ascending ids, if it grows
        self.loaded_state: dict[str, Any] | None = None  # of its optimizer
        self.gradients = RowGradients(spec.padding)
        self.prefetched = Prefetched()
        self.holders: weakref.WeakSet[TableSteps] = weakref.WeakSet()  # their optimizers have it
        self.adopter: TableSteps | None = None  # steps it if there are no holders
        self.awaits_step = False  # a forward pass has trained on it since the last
        self.passes = 0  # backward, since the last step
        self.is_being_stepped = False
        self.adopt_handle(like)
        living.add(self)

    @property
    def name(self) -> str:
        """Slow until it has a home."""
        return (
            self.home.table.name if self.home else path_of(self, root_of(self, all_modules(self)))
        )

    def adopt_handle(self, like: torch.Tensor) -> None:
        """At first and after each conversion, which may have put a plain parameter in its place."""
        if not isinstance(like, Handle):
            self.handle = Handle(like.detach(), like.requires_grad)
            self.handle.table = self
            on_gradient(self.handle, _keep_gradients)
        # Autograd's own is empty, but has the type and the device from before.
        vars(torch.Tensor.__base__)["grad"].__set__(self.handle, None)

    def refuse_copy(self) -> NoReturn:
        raise TypeError(
            f"table '{self.name}' has its rows on the servers, so it cannot be copied or pickled."
            "\n  Save the model's state_dict(), or copy only the parts that have no tables."
        )


def _keep_gradients(handle: Any) -> None:
    table: Table = handle.table
    table.passes += 1
    if table.passes > Table.most_passes:
        Table.most_passes *= 4
        gc.collect()  # an optimizer that the script has dropped holds its tables until then
    if table.adopter is None and not table.holders:
        raise UsageError(
            f"table '{table.name}' has got a gradient, but no optimizer steps it.\n  Make the "
            "optimizer from model.parameters(), or freeze the table with requires_grad_(False)."
        )
    job = table.home and table.home.job
    table.gradients.keep(job.weight if job and job.models else 1)


def tables_among(parameters: Iterable[torch.Tensor]) -> list[Table]:
    return [each.table for each in parameters if type(each) is Handle]


def tables_by_prefix(model: nn.Module) -> dict[str, Table]:
    """Under each that they have in the `state_dict`."""
    return {
        name.removesuffix("handle"): each.table
        for name, each in (model.named_parameters(remove_duplicate=False) if living else ())
        if type(each) is Handle
    }


@contextmanager
def dense_only() -> Iterator[None]:
    """Within it, the `state_dict` and `load_state_dict` of models and optimizers skip tables."""
    before = _dense_only.set(True)
    try:
        yield
    finally:
        _dense_only.reset(before)


def is_dense_only() -> bool:
    return _dense_only.get()


def all_modules(table: Table) -> list[nn.Module]:
    """Neither a module nor an optimizer knows which model it belongs to.

    Those that `gc.freeze()` has hidden are included if the table's is one of them.
    """
    modules = _visible_modules()
    is_visible = any(table in tables_among(each.parameters(recurse=False)) for each in modules)
    if is_visible or gc.get_freeze_count() == 0:
        return modules
    gc.unfreeze()
    try:
        return _visible_modules()
    finally:
        gc.freeze()


def _visible_modules() -> list[nn.Module]:
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    return [each for each in modules if "_modules" in vars(each)]


def root_of(table: Table, modules: list[nn.Module]) -> nn.Module:
    """The largest model that has the table, without wrappers around it."""
    parts = {id(child) for module in modules for child in module.children()}
    tops = (each for each in modules if id(each) not in parts)
    holders = [each for each in tops if table in tables_among(each.parameters())]
    root = max(holders, key=lambda each: len(list(each.modules())), default=nn.Module())
    while True:
        inner = root.module if isinstance(root, DistributedDataParallel) else uncompiled(root)
        if inner is root:
            return root
        root = inner


def path_of(table: Table, model: nn.Module) -> str:
    names = (name for name, each in model.named_parameters() if each is table.handle)
    return next(names, "").rpartition(".")[0] or "table"
