"""torch.compile. The reference stays eager."""

from collections.abc import Callable
from typing import Any

import torch

from gpu_kit.torch_scenarios.pieces import error, perceptron, sgd, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario


def _compiled(run: Run, code: Callable[..., Any], backend: str = "aot_eager") -> Any:
    return torch.compile(code, backend=backend) if isinstance(run, WorkerRun) else code


@scenario("overlap_forward", "workers", seconds=60)
def a_model_is_compiled_in_the_middle_of_training(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    compiled = _compiled(run, lambda x: model(x).sin())
    for step in range(5):
        forward = compiled if step >= 2 else lambda x: model(x).sin()
        optimizer.zero_grad()
        run.backward(run.losses(forward, step))
        optimizer.step()
    return weights(model)


@scenario("workers", "servers", "overlap_forward", tolerance=1e-4, seconds=120)
def a_model_is_compiled_as_a_whole(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    # On a CPU, Inductor would spend a minute in the C++ compiler.
    compiled = _compiled(run, model, "inductor" if run.device.type == "cuda" else "aot_eager")
    for step in range(5):
        optimizer.zero_grad()
        run.backward(run.losses(compiled, step))
        optimizer.step()
    return weights(model)


@scenario("workers", "overlap_forward", seconds=60)
def a_step_is_compiled_with_its_backward_and_its_update(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)

    def take_step(batches: list[torch.Tensor]) -> None:
        optimizer.zero_grad()
        loss = run.backward(lambda rank: error(model(batches[rank])))
        optimizer.step()
        run.record(optimizer, loss)

    compiled = _compiled(run, take_step)
    for step in range(4):
        compiled([run.batch(rank, step) for rank in run.ranks])
    return weights(model)
