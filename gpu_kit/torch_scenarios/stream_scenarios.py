"""A GPU that runs behind its script, on one stream or on two.

Delays on the GPU make work that is not ordered properly run too early. The reference has one
stream and no delays.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from gpu_kit.torch_scenarios.pieces import error, perceptron, sgd, weights
from gpu_kit.torch_scenarios.runs import Loss, Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario

_STEPS = 6
_AUDITED_STEPS = 2  # in which the update on the servers reads all weights
_DELAY_CYCLES = 20_000_000  # about 10 ms


def _delay(run: Run, times: int = 1) -> None:
    if isinstance(run, WorkerRun):
        torch.cuda._sleep(times * _DELAY_CYCLES)


def _streams(run: Run) -> tuple[Any, Any]:
    main = torch.cuda.current_stream()
    return main, torch.cuda.Stream() if isinstance(run, WorkerRun) else main


def _batches(run: Run) -> list[list[torch.Tensor]]:
    """By step and rank. They are made ahead, since making one would wait out the delays."""
    return [[run.batch(rank, step) for rank in run.ranks] for step in range(_STEPS)]


def _late_losses(run: Run, forward: Callable[..., Any], batches: list[torch.Tensor]) -> Loss:
    """Their gradients are computed long after backward has announced them."""

    def loss_of(rank: int) -> torch.Tensor:
        output = forward(batches[rank])
        output.register_hook(lambda _: _delay(run))
        return error(output)

    return loss_of


@scenario(needs_gpu=True)
def training_runs_on_a_side_stream(run: Run) -> Any:
    model, batches, (main, side) = perceptron(run.device), _batches(run), _streams(run)
    optimizer = run.wrap(sgd(model.parameters()), model)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        for batch in batches:
            optimizer.zero_grad()
            run.backward(_late_losses(run, model, batch))
            optimizer.step()
    main.wait_stream(side)
    return weights(model)


@scenario(needs_gpu=True)
def only_forward_and_backward_run_on_a_side_stream(run: Run) -> Any:
    model, batches, (main, side) = perceptron(run.device), _batches(run), _streams(run)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for batch in batches:
        optimizer.zero_grad()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            run.backward(_late_losses(run, model, batch))
        main.wait_stream(side)
        optimizer.step()
        _delay(run)
    return weights(model)


@scenario(needs_gpu=True)
def the_main_stream_and_a_side_stream_share_layers(run: Run) -> Any:
    model, batches, (main, side) = perceptron(run.device), _batches(run), _streams(run)
    optimizer = run.wrap(sgd(model.parameters()), model)

    def forward(x: torch.Tensor) -> torch.Tensor:
        side.wait_stream(main)
        _delay(run, 3)  # of the first use, which puts the new weights in place
        first = model(x)
        with torch.cuda.stream(side):
            second = model(-x)
        main.wait_stream(side)
        second.record_stream(main)
        return first - 2 * second

    for batch in batches:
        optimizer.zero_grad()
        run.backward(_late_losses(run, forward, batch))
        optimizer.step()
        if isinstance(run, WorkerRun):
            run.store.wait_all()  # so that the script waits out no delay with the weights
    return weights(model)


@scenario(needs_gpu=True)
def a_side_stream_reads_the_new_weights_first(run: Run) -> Any:
    model, batches, (main, side) = perceptron(run.device), _batches(run), _streams(run)
    optimizer = run.wrap(sgd(model.parameters()), model)
    totals = [torch.zeros_like(each) for each in model.parameters()]
    for batch in batches:
        optimizer.zero_grad()
        run.backward(_late_losses(run, model, batch))
        main.wait_stream(side)
        optimizer.step()
        if isinstance(run, WorkerRun):
            run.store.wait_all()
        side.wait_stream(main)
        with torch.cuda.stream(side), torch.no_grad():
            _delay(run, 3)
            for total, parameter in zip(totals, model.parameters(), strict=True):
                total.add_(parameter)
    main.wait_stream(side)
    return totals, weights(model)


@contextlib.contextmanager
def _refusing_synchronization(refuses: bool) -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error" if refuses else "default")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@scenario(needs_gpu=True, tolerance=1e-4)
def a_step_makes_no_synchronizing_call(run: Run) -> Any:
    model: Any = nn.Sequential(perceptron(run.device), nn.BatchNorm1d(3)).to(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    alias = model[1].weight.detach()  # the script could write through it, so each step compares
    for step, batch in enumerate(_batches(run)):
        with _refusing_synchronization(isinstance(run, WorkerRun) and step >= _AUDITED_STEPS):
            optimizer.zero_grad()
            loss = run.backward(_late_losses(run, model, batch))
            optimizer.step()
            run.record(optimizer, loss)
    return weights(model), alias


@scenario("overlap_forward", needs_gpu=True)
def a_step_on_the_servers_returns_before_the_gpu_is_done(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    busy = torch.cuda.Event()

    def forward(x: torch.Tensor, delays: int) -> torch.Tensor:
        output = model(x)
        _delay(run, delays)
        busy.record()
        return output

    for step, batch in enumerate(_batches(run)):
        last = step == _STEPS - 1  # by then nothing is loaded or allocated for the first time
        optimizer.zero_grad()
        loss = run.backward(_late_losses(run, partial(forward, delays=50 if last else 1), batch))
        optimizer.step()
        run.record(optimizer, loss)
    if isinstance(run, WorkerRun):
        assert not busy.query(), "backward(), step() or record() has waited for the GPU"
    return weights(model)
