"""Embeddings with `sparse=True`."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn, optim

from gpu_kit.torch_scenarios.pieces import error, saved, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario

_ROWS = 40
# An epsilon this large keeps a gradient near zero from magnifying a difference of rounding.
_RULES: list[Callable[[Iterable[Any]], optim.Optimizer]] = [
    partial(optim.SGD, lr=0.1),
    partial(optim.Adagrad, lr=0.05, lr_decay=0.01, initial_accumulator_value=0.1, eps=0.01),
    partial(optim.SparseAdam, lr=0.01, eps=0.01),
]


class _Recommender(nn.Module):
    """Two of its tables have one width, and the third another."""

    def __init__(self, device: torch.device, sparse: bool = True) -> None:
        super().__init__()
        self.users = nn.Embedding(_ROWS, 4, padding_idx=1, sparse=sparse)
        self.items = nn.EmbeddingBag(_ROWS + 3, 4, mode="sum", sparse=sparse)
        self.biases = nn.Embedding(_ROWS, 1, sparse=sparse)
        self.head = nn.Linear(4, 2)
        self.to(device)

    def tables(self) -> list[Any]:
        return [self.users.weight, self.items.weight, self.biases.weight]

    def forward(self, ids: torch.Tensor, uses_items: bool = True) -> torch.Tensor:
        hidden = self.users(ids[:, 0]) + self.biases(ids[:, 1])
        if uses_items:
            hidden = hidden + self.items(ids, per_sample_weights=ids.to(hidden).cos())
        return error(self.head(hidden.tanh())) if len(ids) else self.head(hidden).sum()


def _ids(run: Run, rank: int, step: int, count: int = 6) -> torch.Tensor:
    """Low ids repeat, within a worker's batch and between workers."""
    return (run.batch(rank, step, count, 3).abs() * 9).long().clamp(max=_ROWS - 1)


def _step(run: Run, optimizers: Sequence[optim.Optimizer], loss: Callable[[int], Any]) -> None:
    for optimizer in optimizers:
        optimizer.zero_grad()
    run.backward(loss)
    for optimizer in optimizers:
        optimizer.step()


def _loss(run: Run, model: nn.Module, step: int) -> Callable[[int], Any]:
    return lambda rank: model(_ids(run, rank, step))


def _state(optimizer: optim.Optimizer) -> Any:
    return copy.deepcopy(optimizer.state_dict()["state"])


@scenario("workers", "servers", tolerance=1e-6)
def sparse_optimizers_train_beside_a_dense_one(run: Run) -> Any:
    def loss(step: int, rank: int) -> Any:
        is_empty = step == 7 or (step, rank) == (3, 0)
        return model(_ids(run, rank, step, 0 if is_empty else 6))

    results = []
    for rule in _RULES:
        torch.manual_seed(0)
        model = _Recommender(run.device)
        sparse = run.wrap(rule(model.tables()), model)
        dense = run.wrap(optim.SGD(model.head.parameters(), 0.05, momentum=0.5), model)
        scheduler = optim.lr_scheduler.ExponentialLR(sparse, 0.98)
        for step in range(100):
            _step(run, [sparse, dense], partial(loss, step))
            scheduler.step()
        results.append((weights(model), _state(sparse)))
        run.close(sparse)
        run.close(dense)
    return results


@scenario("workers")
def backward_leaves_the_sparse_mean(run: Run) -> Any:
    model = _Recommender(run.device)
    model.register_parameter("plain", nn.Parameter(torch.zeros(_ROWS, 4, device=run.device)))
    optimizer = run.wrap(optim.SGD(model.parameters(), 0.1, momentum=0.9), model)

    def loss(step: int, rank: int) -> Any:
        ids = _ids(run, rank, step)
        plain = nn.functional.embedding(ids, model.get_parameter("plain"), sparse=True)
        return model(ids) + error(plain)

    seen = []
    tables: list[Any] = [*model.tables(), model.plain]
    for step in range(3):
        _step(run, [optimizer], partial(loss, step))
        for each in tables:
            assert each.grad.is_sparse and (each.grad.is_coalesced() or type(run) is Run)
            seen.append((each.grad.coalesce().indices(), each.grad.to_dense()))
    return seen, weights(model)


@scenario()
def sparse_weights_may_be_unused_and_accumulate(run: Run) -> Any:
    model = _Recommender(run.device)
    model.head.requires_grad_(False)
    model.biases.requires_grad_(False)
    optimizer = run.wrap(optim.SparseAdam(model.tables(), 0.01, eps=0.01, maximize=True), model)

    def loss(step: int, rank: int) -> Any:
        uses_items = step in (2, 6, 14) or (step, rank) in ((1, 0), (5, 1))
        return None if (step, rank) == (3, 1) else model(_ids(run, rank, step), uses_items)

    for step in range(9):
        model.biases.requires_grad_(step >= 2)
        optimizer.zero_grad(set_to_none=step != 7)
        if step in (4, 5):
            with run.no_sync(optimizer):
                run.backward(partial(loss, 10 + step))
        run.backward(partial(loss, step))
        optimizer.step()
    return weights(model), _state(optimizer)


@scenario("workers", "servers")
def a_sparse_weight_may_also_be_used_densely(run: Run) -> Any:
    model = _Recommender(run.device)
    optimizer = run.wrap(optim.SGD(model.parameters(), 0.1), model)

    def loss(step: int, rank: int) -> Any:
        is_tied = step in (1, 2) or (step, rank) in ((3, 0), (6, 1))
        total = model(_ids(run, rank, step))
        return total + error(run.batch(rank, step) @ model.users.weight.T) if is_tied else total

    for step in range(8):
        _step(run, [optimizer], partial(loss, step))
        if run.mode == "workers":
            assert model.tables()[0].grad.is_sparse == (step not in (1, 2, 3, 6))
    return weights(model)


@scenario()
def sparse_gradients_are_clipped_and_scaled(run: Run) -> Any:
    def scaled(step: int, rank: int) -> Any:
        loss = model(_ids(run, rank, step))
        if (step, rank) == (2, 1):
            loss = loss + model.biases(_ids(run, rank, step)).sum() * 1e38
        return scaler.scale(loss)

    seen = []
    for trains_head in (True, False):
        torch.manual_seed(0)
        # PyTorch clips only dense gradients.
        model = _Recommender(run.device, sparse=isinstance(run, WorkerRun))
        model.head.requires_grad_(trains_head)
        optimizer = run.wrap(optim.SGD(model.parameters(), 1), model, max_grad_norm=0.05)
        scaler = torch.amp.GradScaler(run.device.type, init_scale=256)
        for step in range(4):
            optimizer.zero_grad()
            run.backward(partial(scaled, step))
            scaler.step(optimizer)
            scaler.update()
            seen.append((run.grad_norm(optimizer), weights(model)))
        assert scaler.get_scale() == 128 and seen[-1][0] > 0.05
        run.close(optimizer)
    return seen


@scenario("workers", "overlap_forward")
def sparse_weights_and_their_state_are_loaded_and_changed(run: Run) -> Any:
    results: list[Any] = []
    for rule in _RULES[1:]:
        torch.manual_seed(0)
        model = _Recommender(run.device)
        model.head.requires_grad_(False)
        own = rule(model.tables())
        optimizer = run.wrap(own, model)
        model.users.weight.data[7] = 0.5
        moments = [(weights(model), saved(optimizer.state_dict()))]
        for step in range(9):
            _step(run, [optimizer], _loss(run, model, step))
            if step == 1:
                moments.append((weights(model), saved(optimizer.state_dict())))
            elif step in (3, 5):
                model_state, optimizer_state = moments.pop(0)
                model.load_state_dict(model_state)
                optimizer.load_state_dict(optimizer_state)
            elif step == 6:
                model.items.weight.data.clamp_(-0.3, 0.3)
            results.append(weights(model))
        run.close(optimizer)
        results.append(_state(own))
        optimizer = run.wrap(own, model)
        _step(run, [optimizer], _loss(run, model, 9))
        results.append((weights(model), _state(optimizer)))
        run.close(optimizer)
    return results


@scenario("workers", "servers")
def a_write_through_data_to_rows_that_the_last_step_spared_counts(run: Run) -> Any:
    model = nn.Embedding(_ROWS, 4, sparse=True).to(run.device)
    optimizer = run.wrap(optim.SGD(model.parameters(), 0.1), model)

    def loss(step: int, rank: int) -> Any:
        return error(model(torch.tensor([4 * step + rank], device=run.device)))

    for step in range(5):
        _step(run, [optimizer], partial(loss, step))
        if step == 0:
            model.weight.data[5] = 2
            model.weight.data[12:].neg_()
    return weights(model)


@scenario("workers", "servers", tolerance=0.02)
def sparse_weights_may_have_16_bits(run: Run) -> Any:
    model = _Recommender(run.device).bfloat16()
    optimizer = run.wrap(optim.SGD(model.parameters(), 1), model)
    for step in range(3):
        _step(run, [optimizer], _loss(run, model, step))
    return weights(model)


@scenario("servers", "local_gradients", store="async", tolerance=1e-6)
def async_look_ups_and_other_reads_get_the_latest_rows(run: Run) -> Any:
    """The workers take turns."""
    model = _Recommender(run.device)
    model.head.requires_grad_(False)
    optimizer = run.wrap(_RULES[2](model.tables()), model)
    store = run.store if isinstance(run, WorkerRun) else None
    with torch.no_grad():
        model.users.weight.mul_(0.5)
    optimizer.step()
    for step in range(4):
        for rank in run.ranks:
            if store is None or rank == store.rank:
                optimizer.zero_grad()
                model(_ids(run, rank, step)).backward()
                optimizer.step()
            if store is not None:
                store.barrier()
    return weights(model), _state(optimizer)
