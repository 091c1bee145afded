"""Makes an optimizer's calls cover its tables too."""

import functools
import gc
import traceback
from collections import defaultdict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from paceline.kvstore import KVStore, RowPush, Ticket, UsageError
from paceline.torch._backward import untraced
from paceline.torch._members import Members
from paceline.torch._strategy import Closure
from paceline.torch._tables import contents, look_ups
from paceline.torch._tables.placement import place_for_plain_script
from paceline.torch._tables.table import Home, Table, is_dense_only, tables_among

# In a group that has tables: the rate at which they train with their own. It is saved with it.
_BASE_RATE = "base_lr_of_tables"
_ATTRIBUTE = "paceline_tables"

Group = dict[str, Any]


class TableSteps:
    """Of one optimizer. Its tables are those whose handles it has, and those that it adopts."""

    @staticmethod
    def find(optimizer: object) -> "TableSteps | None":
        """Wrappers around an optimizer pass its attributes on."""
        return getattr(optimizer, _ATTRIBUTE, None)

    @staticmethod
    def of(optimizer: Optimizer) -> "TableSteps":
        return TableSteps.find(optimizer) or TableSteps(optimizer)

    def __init__(self, optimizer: Optimizer) -> None:
        self.overflowed = False  # a gradient of a row on any worker, at the latest unscaling
        self._optimizer = optimizer
        self._adopted: list[Table] = []
        self._has_new_adoptions = False
        self._base_rates: list[float | None] = []  # by group, while a state is being loaded
        self._loading: list[dict[str, Any]] = []
        setattr(optimizer, _ATTRIBUTE, self)
        self._wrap_step()
        self._wrap_zero_grad()
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._before_loading)
        optimizer.register_load_state_dict_post_hook(self._after_loading)

    def hold(self, group: Group) -> None:
        group.setdefault(_BASE_RATE, float(group.get("lr") or 0))
        for table in tables_among(group["params"]):
            table.holders.add(self)

    def adopt(self, tables: list[Table]) -> None:
        """It steps them while no optimizer holds them, unless another has adopted them."""
        for table in self._adopted:
            table.adopter = None
        self._adopted = [each for each in tables if each.adopter is None]
        for table in self._adopted:
            table.adopter = self
        self._has_new_adoptions = True

    def step(self, update: Callable[[Closure | None], Any], closure: Closure | None) -> Any:
        """`update` steps the dense parameters, unless the rows' gradients are refused."""
        tables = self._claim()
        try:
            if closure is None:
                pushes = self._push(tables)
                loss = update(None)
            else:
                loss = update(functools.partial(self._run_closure, closure, tables))
                pushes = self._push(tables)
        finally:
            for table, _ in tables:
                table.is_being_stepped = False
        _wait(pushes)
        return loss

    @untraced
    def unscale(self, scale: float) -> None:
        """Collective, in sync mode."""
        tables = [table for table, _ in self._tables()]
        _require_homes(tables)
        for table in tables:
            table.gradients.scale(1 / scale if scale > 0 else torch.inf)
        self.overflowed = not all(table.gradients.are_finite() for table in tables)
        for store in {_home(table).store for table in tables}:
            if not store.is_async and (members := Members(store)).are_several:
                self.overflowed = members.reduce("overflows of rows", [self.overflowed])[0] > 0

    @untraced
    def clear_gradients(self) -> None:
        for table, _ in self._tables():
            table.gradients.clear()

    def _tables(self) -> list[tuple[Table, Group | None]]:
        if self._has_new_adoptions:
            self._has_new_adoptions = False
            if any(each.holders and self not in each.holders for each in self._adopted):
                gc.collect()  # or each worker would free a dropped optimizer at another step
        groups = self._optimizer.param_groups
        held = [(table, group) for group in groups for table in tables_among(group["params"])]
        return [*held, *((table, None) for table in self._adopted if not table.holders)]

    @untraced
    def _claim(self) -> list[tuple[Table, Group | None]]:
        """An optimizer's step may call that of another one with the same parameters."""
        tables = [each for each in self._tables() if not each[0].is_being_stepped]
        _require_homes([table for table, _ in tables])
        for table, _ in tables:
            table.is_being_stepped = True
        return tables

    @staticmethod
    def _run_closure(closure: Closure, tables: list[tuple[Table, Group | None]]) -> Any:
        loss = closure()
        _require_finite([table for table, _ in tables])
        return loss

    @staticmethod
    @untraced
    def _push(tables: list[tuple[Table, Group | None]]) -> list[Ticket]:
        """Returns those that must be done before the step is reported."""
        calls: defaultdict[KVStore, list[RowPush]] = defaultdict(list)
        for table, group in tables:
            home = _home(table)
            if table.gradients or not home.store.is_async:
                calls[home.store].append(_push_of(table, home, _factor_of(table, group)))
        tickets = {}
        for store, pushes in calls.items():
            _require_all_ranks(store, pushes[0])
            tickets[store] = store.push_rows(pushes)
        for table, _ in tables:
            table.gradients.clear()
            table.awaits_step, table.passes = False, 0
        look_ups.after_push(table for table, _ in tables)
        jobs = {_home(table).job for table, _ in tables}
        return [tickets[j.store] for j in jobs if j and j.progress.is_prompt and j.store in tickets]

    def _wrap_step(self) -> None:
        """Hooks would not do: a closure's gradients come between them, and an error skips one."""
        optimizer = self._optimizer
        plain: Any = optimizer.step

        @functools.wraps(getattr(plain, "__func__", plain))
        def step(_: Optimizer, *arguments: Any, **options: Any) -> Any:
            def update(closure: Closure | None) -> Any:
                if closure is None:
                    return plain(*arguments, **options)
                if "closure" in options:
                    return plain(*arguments, **{**options, "closure": closure})
                return plain(closure, *arguments[1:], **options)

            closure = options.get("closure", arguments[0] if arguments else None)
            return self.step(update, closure if callable(closure) else None)

        # A scheduler wraps it in turn, and takes it for a method.
        vars(optimizer)["step"] = MethodType(step, optimizer)

    def _wrap_zero_grad(self) -> None:
        plain = self._optimizer.zero_grad

        @functools.wraps(plain)
        def zero_grad(*arguments: Any, **options: Any) -> None:
            self.clear_gradients()
            plain(*arguments, **options)

        vars(self._optimizer)["zero_grad"] = zero_grad

    def _save(self, _: Optimizer, state: dict[str, Any]) -> None:
        if not (is_dense_only() or _is_moving_to_a_device()):
            state["tables"] = [contents.save_state(table) for table, _ in self._tables()]

    def _before_loading(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        self._base_rates = [group.get(_BASE_RATE) for group in optimizer.param_groups]
        self._loading = []
        if is_dense_only() or (saved := state.get("tables")) is None:
            return
        if len(saved) != len(tables := self._tables()):
            raise ValueError(f"the state has {len(saved)} tables, and the optimizer {len(tables)}")
        pairs = zip(tables, saved, strict=True)
        self._loading = [contents.checked_state(table, each) for (table, _), each in pairs]

    def _after_loading(self, optimizer: Optimizer) -> None:
        for group, rate in zip(optimizer.param_groups, self._base_rates, strict=True):
            if rate is not None:
                group.setdefault(_BASE_RATE, rate)
        loading, self._loading = self._loading, []
        for (table, _), state in zip(self._tables(), loading, strict=False):
            table.rule.lr = state.pop("lr")
            contents.load_state(table, state)


def _is_moving_to_a_device() -> bool:
    """Accelerate's prepare() does that by saving and loading. The tables' state stays where it is.

    The stack tells, whenever the script has imported that package.
    """
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("accelerate.optimizer", "__init__")
        for frame, _ in traceback.walk_stack(None)
    )


def _home(table: Table) -> Home:
    assert table.home is not None
    return table.home


def _require_homes(tables: list[Table]) -> None:
    if homeless := [each for each in tables if each.home is None]:
        place_for_plain_script(homeless)


def _push_of(table: Table, home: Home, factor: float) -> RowPush:
    """One with no weight only takes its turn. If all are such, the table counts no step."""
    parts, optimizer = table.gradients.on_host(), table.rule.scaled(factor)
    if not parts:
        return RowPush(home.table, None, None, optimizer, 0.0, "per_worker")
    ids, values = parts[0] if len(parts) == 1 else map(list, zip(*parts, strict=True))
    return RowPush(home.table, ids, values, optimizer, 1.0, "per_worker")


def _factor_of(table: Table, group: Group | None) -> float:
    """By which a scheduler or the script has changed the group's rate."""
    if group is None:
        return 1.0
    # OneCycleLR pays no heed to the rate that its optimizer was made with.
    rate = float(group.get("lr") or 0)
    base = float(group.get("max_lr") or group.get(_BASE_RATE) or 0)
    if base == 0 and group.get("lr") is not None and table.handle.requires_grad:
        raise UsageError(
            f"the rate of table '{table.name}' changes in proportion to its optimizer's, and that "
            "was made with a rate of 0.\n  Make the optimizer with its full rate, and lower that "
            "before the first step. To freeze the table, call its requires_grad_(False)."
        )
    return rate / base if base else 1.0


@untraced
def _require_finite(tables: list[Table]) -> None:
    for table in tables:
        if not table.gradients.are_finite():
            raise UsageError(
                f"the gradient of table '{table.name}' has a NaN or an infinity, and the step was "
                "not taken.\n  If training diverged, lower the learning rate."
            )


def _require_all_ranks(store: KVStore, push: RowPush) -> None:
    if store.num_servers == 0 and dist.is_initialized() and dist.get_world_size() > 1:
        raise UsageError(
            f"table '{push.table.name}' was trained before init_process_group(), so each rank has "
            "one of its own.\n  Call init_process_group() before the first training pass."
        )


@untraced
def _wait(tickets: list[Ticket]) -> None:
    for ticket in tickets:
        ticket.wait()
