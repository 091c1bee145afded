"""Tables whose rows are on the servers, beside PyTorch's own modules with the same rows."""

from functools import partial
from typing import Any

import torch
from torch import nn, optim

import paceline.torch
from gpu_kit.torch_scenarios.pieces import error, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario

_ROWS, _RATE = 11, 0.3


def _model(run: Run) -> Any:
    """Each worker draws other rows, and all must train on worker 0's."""
    head, words, tags = nn.Linear(4, 3), torch.randn(_ROWS, 4), torch.randn(_ROWS, 4)
    kinds: Any = paceline.torch if isinstance(run, WorkerRun) else nn
    options = {} if kinds is nn else {"optimizer": "sgd", "lr": _RATE}
    parts = {
        "words": kinds.Embedding.from_pretrained(words, freeze=False, padding_idx=2, **options),
        "tags": kinds.EmbeddingBag.from_pretrained(tags, freeze=False, mode="sum", **options),
        "head": head,
    }
    return nn.ModuleDict(parts).to(run.device)


def _ids(step: int, rank: int) -> torch.Tensor:
    """On the host."""
    return torch.randint(_ROWS, (5, 3), generator=torch.Generator().manual_seed(100 * step + rank))


def _loss(run: Run, model: Any, step: int, rank: int) -> torch.Tensor:
    ids = _ids(step, rank).to(run.device)
    features = model.tags(ids, per_sample_weights=run.batch(rank, step, 5, 3))
    if (step + rank) % 3 > 0:
        features = features + model.words(ids[:, 0]) * model.words(ids[:, 1].int())
    return error(model.head(features))


@scenario()
def tables_on_the_servers_are_fetched_ahead_and_accumulate(run: Run) -> Any:
    model = _model(run)
    optimizer = run.wrap(optim.SGD(model.parameters(), _RATE), model)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    for step in range(6):
        optimizer.zero_grad()
        if isinstance(run, WorkerRun):
            ids = _ids(step + 1, run.store.rank)
            paceline.torch.prefetch({model.tags: ids, model.words: [ids[:, 0], ids[:, 1]]})
        with run.no_sync(optimizer):
            run.backward(partial(_loss, run, model, 10 + step))
        run.backward(partial(_loss, run, model, step))
        optimizer.step()
        scheduler.step()
    return weights(model)


@scenario()
def an_overflow_in_one_workers_rows_skips_the_step_everywhere(run: Run) -> Any:
    model = _model(run)
    optimizer = run.wrap(optim.SGD(model.parameters(), _RATE), model)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024)

    def scaled(step: int, rank: int) -> torch.Tensor:
        loss = _loss(run, model, step, rank)
        if (step, rank) == (2, run.workers - 1):
            loss = loss + model.words(torch.tensor(5, device=run.device))[0] * 1e38
        return scaler.scale(loss)

    for step in range(5):
        optimizer.zero_grad()
        run.backward(partial(scaled, step))
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    return weights(model)


@scenario("workers", "servers")
def a_table_is_loaded_in_training_and_one_worker_is_idle(run: Run) -> Any:
    model = _model(run)
    optimizer = run.wrap(optim.SGD(model.parameters(), _RATE), model)
    first = weights(model)

    def loss(step: int, rank: int) -> torch.Tensor | None:
        return None if (step, rank) == (1, 1) else _loss(run, model, step, rank)

    for step in range(5):
        optimizer.zero_grad()
        run.backward(partial(loss, step))
        optimizer.step()
        if step == 2:
            model.words.load_state_dict({"weight": first["words.weight"]})
    return weights(model)
