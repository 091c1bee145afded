"""Async mode. The workers take turns, so that the result is known."""

import copy
from functools import partial
from typing import Any

import torch

from gpu_kit.torch_scenarios.pieces import error, perceptron, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario
from paceline.torch import DistributedOptimizer

_STEPS = 5
_ON_SERVERS = ("servers", "overlap_forward", "local_gradients")
# Without momentum the servers' replies do not look ahead.
_OPTIONS: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.05}


def _in_turns(run: Run, limit: float | None = None) -> Any:
    """A worker computes with the weights that followed its own last push."""
    model = perceptron(run.device)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), **_OPTIONS), model, limit)
    copies = [copy.deepcopy(model) for _ in run.ranks]
    for step in range(_STEPS):
        for rank, stale in enumerate(copies):
            loss = error(stale(run.batch(rank, step)))
            gradients = torch.autograd.grad(loss, list(stale.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
            optimizer.step()
            stale.load_state_dict(model.state_dict())
    return weights(model)


def _pushing_in_turns(run: WorkerRun, limit: float | None = None) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), **_OPTIONS), model, limit)
    for step in range(_STEPS):
        for rank in run.ranks:
            if rank == run.store.rank:
                optimizer.zero_grad()
                run.backward(run.losses(model, step))
                optimizer.step()
            run.store.barrier()
    assert isinstance(optimizer, DistributedOptimizer)
    optimizer.synchronize()
    return weights(model)


@scenario(*_ON_SERVERS, reference=_in_turns, store="async")
def each_async_push_is_an_update(run: WorkerRun) -> Any:
    return _pushing_in_turns(run)


@scenario(*_ON_SERVERS, reference=partial(_in_turns, limit=0.05), store="async")
def each_async_step_is_clipped_by_itself(run: WorkerRun) -> Any:
    return _pushing_in_turns(run, 0.05)
