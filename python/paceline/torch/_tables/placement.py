"""Gives tables their home on the servers, which all workers must do together.

That is when a DistributedOptimizer is made. With a plain optimizer it is when training begins, so
that until then the script may choose its store, and one worker may use the model alone.
"""

import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline import kvstore
from paceline.kvstore import KVStore, TableInit, UsageError
from paceline.torch._job import Job, Names
from paceline.torch._private import is_within_join
from paceline.torch._tables import contents
from paceline.torch._tables.loaders import Loaders
from paceline.torch._tables.table import (
    Home,
    Table,
    all_modules,
    living,
    path_of,
    root_of,
    tables_among,
)
from paceline.torch._wrappers import take_over

# An unchanged script's attachment joins the job its own way, if it can.
before_joining: list[Callable[[], None]] = []
_seen: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
_counted: weakref.WeakSet[Job] = weakref.WeakSet()  # those that were joined for their tables


def refuse_local_steps(table: Table) -> None:
    raise UsageError(
        f"local steps train a copy of the model on each worker, and table '{table.name}' is only "
        "on the servers.\n  Leave local steps out, or use torch.nn.Embedding."
    )


def place_for_optimizer(job: Job, model: nn.Module) -> None:
    """Collective."""
    tables, prefix = tables_among(model.parameters()), job.add_model(model)
    for table in tables:
        if table.home and table.home.store is not job.store and job.store.num_servers > 0:
            raise UsageError(
                f"table '{table.name}' has been trained in this process alone, before it joined "
                "the job.\n  Make the DistributedOptimizer before the first training pass."
            )
    names = {each: prefix + path_of(each, model) for each in tables if each.home is None}
    _declare(job.store, job, names)


def place_for_plain_script(needed: list[Table]) -> None:
    """Collective. Workers may begin with different tables, so it takes all that will be trained."""
    if os.environ.get("PACELINE_LOCAL_STEPS"):
        refuse_local_steps(needed[0])
    store, job = _join()
    held = [] if job is None else _held()
    modules = all_modules(needed[0])
    roots: dict[Table, nn.Module] = {}
    for table in (*needed, *held):
        if table.home is None and table not in roots:
            root = root_of(table, modules)
            roots |= dict.fromkeys((table, *tables_among(root.parameters())), root)
    tables = sorted((each for each in roots if each.home is None), key=lambda each: each.number)
    if job is not None and job.local_steps is not None:
        refuse_local_steps(needed[0])
    if job is not None and job.loop is not None:
        job.object_to(
            f"its table '{needed[0].name}' is in no DistributedOptimizer's model",
            "Give the DistributedOptimizer a model that has all tables, such as a ModuleList.",
        )
    names = {}
    for table in tables:
        prefix = job.add_model(roots[table]) if job in _counted and job is not None else ""
        names[table] = prefix + path_of(table, roots[table])
    if job is not None and job in _counted:
        job.progress.follow(roots[tables[0]])
    _declare(store, job, names)


@functools.cache
def watch_ddp() -> None:
    take_over(_before_ddp_forward)


def _before_ddp_forward(wrapper: DistributedDataParallel, _: Any) -> bool:
    """A worker that uses no table in its first pass would meet the others only after backward."""
    if not torch.is_grad_enabled():
        return False
    if is_within_join(wrapper) and (trained := _held()):
        raise UsageError(
            f"Join lets workers take unequally many steps, and table '{trained[0].name}' needs "
            "each step of every worker.\n  Give all workers equally many batches."
        )
    if wrapper not in _seen and any(each.training for each in wrapper.module.modules()):
        _seen.add(wrapper)
        tables = [*tables_among(wrapper.parameters()), *_held()]
        if homeless := [each for each in tables if each.home is None]:
            place_for_plain_script(homeless)
    return False


def _held() -> list[Table]:
    """By optimizers. One that the script has dropped may have been freed on only some workers."""
    if any(each.holders for each in living):
        gc.collect()
    return sorted((each for each in living if each.holders), key=lambda each: each.number)


def _join() -> tuple[KVStore, Job | None]:
    for join in before_joining:
        join()
    store = kvstore.current() or kvstore.create()
    # With no Job to keep it, a lone process's store is freed with its tables.
    if store.num_servers == 0:
        return store, None
    if (job := Job.find(store)) is None:
        job = Job.of(store, {"tables": "stepped by the script's own optimizer"})
        _count_steps(job)
    return store, job


def _count_steps(job: Job) -> None:
    from paceline.torch._attach.steps import Steps, learning_rate_of  # whose package imports this

    def end_step(optimizer: torch.optim.Optimizer | None) -> None:
        if Job.find(job.store) is job and not job.has_optimizer:
            if job.progress.steps == 0:
                job.check_first_step()
                _warn_if_unshared(job)
            job.progress.end_step(learning_rate_of(optimizer))

    _counted.add(job)
    Steps(end_step)


def _warn_if_unshared(job: Job) -> None:
    """With a process group, the script may average the dense gradients in any way."""
    if job.members.count == 1 or not job.members.is_first or dist.is_initialized():
        return
    parameters = (each for model in job.models.values() for each in model.parameters())
    if any(each.requires_grad and each.numel() for each in parameters):
        job.store.warn(
            "the workers share the model's tables, but each trains its own copy of the other "
            "weights, unless the script exchanges those. Wrap the optimizer in a "
            "paceline.torch.DistributedOptimizer."
        )


def _declare(store: KVStore, job: Job | None, names: dict[Table, str]) -> None:
    if not names:
        return
    Loaders.of(store)
    taken = job.names if job else Names()
    declared = store.init_tables([_describe(each, taken.take(n)) for each, n in names.items()])
    for table, stored in zip(names, declared, strict=True):
        state, table.loaded, table.loaded_state = table.loaded_state, None, None
        table.home = Home(store, stored, job)
        if state is not None and state["step"] > 0:
            contents.load_state(table, state)


def _describe(table: Table, name: str) -> TableInit:
    spec = table.spec
    ids, values = table.loaded or (None, None)
    if values is None and spec.rows is not None and spec.padding is not None:
        ids, values = np.array([spec.padding]), np.zeros((1, spec.width), np.float32)
    return TableInit(
        name,
        spec.rows,
        spec.width,
        spec.first,
        table.rule.scaled(),
        admit_after=spec.admit_after,
        memory_limit=spec.memory_limit,
        values=values,
        ids=ids,
    )
