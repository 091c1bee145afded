"""`max_grad_norm` and GradScaler, wherever the update runs, beside `clip_grad_norm_`."""

from functools import partial
from typing import Any

import torch
from torch import nn, optim

from gpu_kit.torch_scenarios.pieces import error, perceptron, sgd, weights
from gpu_kit.torch_scenarios.runs import Run
from gpu_kit.torch_scenarios.scenario import scenario

_LIMIT = 0.05


@scenario()
def max_grad_norm_clips_the_mean_over_all_groups(run: Run) -> Any:
    model = perceptron(run.device)
    groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": model[2].parameters()}]
    optimizer = run.wrap(sgd(groups), model, max_grad_norm=_LIMIT)
    norms = []
    for step in range(5):
        optimizer.zero_grad()
        with run.no_sync(optimizer):
            run.backward(run.losses(model, 10 + step))
        if step != 2:
            run.backward(run.losses(model, step))
        optimizer.step()
        norms.append(run.grad_norm(optimizer))
    assert min(norms) > _LIMIT
    return norms, weights(model)


@scenario()
def the_norm_is_over_the_parameters_that_have_gradients(run: Run) -> Any:
    model = nn.ModuleList(perceptron(run.device) for _ in range(3))
    model[2].requires_grad_(False)
    adamw = optim.AdamW(model.parameters(), 0.05, eps=0.01)
    optimizer = run.wrap(adamw, model, max_grad_norm=_LIMIT)

    def loss(step: int, rank: int) -> torch.Tensor:
        used = [True, (step, rank) in ((1, 0), (3, run.workers - 1)), True]
        batch = run.batch(rank, step)
        outputs = [part(batch) for part, uses in zip(model, used, strict=True) if uses]
        return error(torch.stack(outputs).sum(0))

    norms = []
    for step in range(6):
        model[2].requires_grad_(step >= 4)
        optimizer.zero_grad()
        run.backward(partial(loss, step))
        optimizer.step()
        norms.append(run.grad_norm(optimizer))
    return norms, weights(model), optimizer.state_dict()["state"]


@scenario("servers", "overlap_forward")
def a_scaler_leaves_unused_parameters_alone_and_serves_an_idle_worker(run: Run) -> Any:
    model = nn.ModuleList(perceptron(run.device) for _ in range(2))
    optimizer = run.wrap(optim.AdamW(model.parameters(), 0.05, eps=0.01), model)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=256)

    def scaled(step: int, rank: int) -> torch.Tensor | None:
        idle = (step, rank) == (2, 1)
        return None if idle else scaler.scale(error(model[0](run.batch(rank, step))))

    for step in range(4):
        optimizer.zero_grad(set_to_none=step == 2)
        run.backward(partial(scaled, step))
        scaler.step(optimizer)
        scaler.update()
    return weights(model)


@scenario()
def each_optimizer_clips_and_skips_by_itself(run: Run) -> Any:
    model = perceptron(run.device)
    optimizers = [
        run.wrap(sgd(model[layer].parameters()), model, max_grad_norm=limit)
        for layer, limit in ((0, _LIMIT), (2, 2 * _LIMIT))
    ]
    scaler = torch.amp.GradScaler(run.device.type, init_scale=256)

    def scaled(step: int, rank: int) -> torch.Tensor:
        return scaler.scale(error(model(run.batch(rank, step))))

    for step in range(4):
        model.zero_grad()
        spoil = model[2].bias.register_hook(partial(torch.mul, torch.inf if step == 2 else 1))
        run.backward(partial(scaled, step))
        spoil.remove()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 128
    return [run.grad_norm(each) for each in optimizers], weights(model)


@scenario()
def gradscaler_skips_whole_steps_and_the_others_are_clipped(run: Run) -> Any:
    model = perceptron(run.device)
    adamw = optim.AdamW(model.parameters(), 0.05, eps=0.01)
    optimizer = run.wrap(adamw, model, max_grad_norm=_LIMIT)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024, growth_interval=2)

    def scaled(step: int, rank: int) -> torch.Tensor:
        loss = error(model(run.batch(rank, step)))
        if (step, rank) in ((0, 0), (3, run.workers - 1)):
            loss = loss + model[0].bias[0] * 1e38  # only one element's gradient overflows
        return scaler.scale(loss)

    seen = []
    for step in range(6):
        optimizer.zero_grad()
        run.backward(partial(scaled, step))
        if step % 2 == 1:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        seen.append((scaler.get_scale(), run.grad_norm(optimizer), weights(model)))
    assert [scale for scale, *_ in seen] == [512, 512, 1024, 512, 512, 1024]
    return seen, optimizer.state_dict()["state"]
