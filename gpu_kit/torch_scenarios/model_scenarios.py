"""What scripts have in their models, and do with their weights."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_kit.torch_scenarios.pieces import error, perceptron, saved, sgd, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario


def trained(run: Run, model: nn.Module, *shape: int) -> Any:
    model.to(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    return run.train(model, optimizer, range(4), *shape), optimizer.state_dict()["state"]


@scenario()
def channels_last_and_buffers_of_every_type(run: Run) -> Any:
    model: Any = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 2, 1))
    model.to(memory_format=torch.channels_last)
    model.register_buffer("mask", torch.tensor([-torch.inf, 0, torch.rand(1).item()]))
    model.register_buffer("large", torch.randint(2**62, (3,)))
    model.register_buffer("flags", torch.rand(7) < 0.5)
    model.register_buffer("precise", torch.rand((), dtype=torch.float64))
    state, momenta = trained(run, model, 4, 3, 5, 5)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    return state, momenta, state["large"].view(torch.uint8)


class Attending(nn.Module):
    """Uses parameters outside their modules' forward, twice, and after their gradient is done."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)
        self.embedding = nn.Embedding(4, 4)
        self.head = nn.Linear(4, 4)
        self.head.weight = self.embedding.weight
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.late = nn.Linear(4, 4)
        self.recurrent = nn.GRU(4, 4)

    def forward(self, x: torch.Tensor) -> Any:
        x = torch.cat([x, self.embedding.weight]) * self.scale @ self.late.weight.detach()
        x = self.recurrent(self.attention(x, x, x)[0])[0]
        return self.late(self.head(x))


@scenario()
def tied_parameters_and_those_used_outside_their_modules(run: Run) -> Any:
    return trained(run, Attending())


@scenario("workers")
def a_gradient_shares_its_memory_with_one_that_backward_has_yet_to_read(run: Run) -> Any:
    model: Any = nn.Linear(4, 3)
    model.offset = nn.Parameter(torch.randn(15))
    optimizer = run.wrap(sgd(model.to(run.device).parameters()), model)

    def forward(x: torch.Tensor) -> torch.Tensor:
        output = model(x)
        if isinstance(run, WorkerRun):
            output.register_hook(lambda _: run.store.wait_all())  # the offset's mean comes first
        # Autograd makes the offset's gradient a view of the output's.
        return output + model.offset.view(5, 3)

    gradients = []  # while the old ones are held, a CPU takes the same path as a GPU
    for step in range(3):
        optimizer.zero_grad()
        run.backward(run.losses(forward, step))
        gradients.append(model.offset.grad)
        optimizer.step()
    return gradients, weights(model)


class Checkpointed(nn.Module):
    def __init__(self, reentrant: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.reentrant = reentrant

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = checkpoint(layer, x.tanh(), use_reentrant=self.reentrant)
        return x


@scenario()
def activations_are_checkpointed(run: Run) -> Any:
    return trained(run, Checkpointed(reentrant=True)), trained(run, Checkpointed(reentrant=False))


@scenario(tolerance=2e-3)
def autocast(run: Run) -> Any:
    model = perceptron(run.device)
    model.forward = torch.autocast(run.device.type, torch.bfloat16)(model.forward)
    return trained(run, model)


@scenario(tolerance=3e-2)
def bfloat16_parameters(run: Run) -> Any:
    model = perceptron(run.device).bfloat16()
    model.register_forward_pre_hook(lambda _, arguments: arguments[0].bfloat16())
    return trained(run, model)[0]


@scenario()
def every_way_to_read_weights_after_a_step_gets_the_new_ones(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    alias = model[2].bias.detach()
    weight = model[0].weight
    assert isinstance(weight, nn.Parameter)
    reads: list[Callable[[], Any]] = [
        alias.clone,
        lambda: torch.inference_mode()(model)(run.batch(0, 0)).clone(),
        lambda: weights(copy.deepcopy(model)),
        lambda: weights(saved(model)),
        lambda: weight.data.clone(),
        weight.tolist,
        lambda: torch.mul(input=torch.ones(1, device=run.device), other=weight).detach(),
        lambda: nn.utils.parameters_to_vector(model.parameters()).detach(),
        lambda: torch._foreach_norm([weight])[0].detach(),
        lambda: torch.tensor(weight.detach().cpu().numpy()),
        lambda: torch.zeros(8, 4).copy_(weight).detach(),
    ]
    seen = []
    for step, read in enumerate(reads):
        optimizer.zero_grad()
        run.backward(run.losses(model, step))
        seen.append(weight.detach().clone())  # still the old ones
        optimizer.step()
        seen.append(read())
    return seen


@scenario("workers", "servers")
def reads_that_pytorch_does_not_announce_get_the_new_weights_by_default(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    weight = model[0].weight
    reads: list[Callable[[], torch.Tensor]] = [
        lambda: torch.tensor(weight),
        lambda: torch.asarray(weight, copy=True),
        lambda: nn.Parameter(weight).clone(),
        lambda: torch.vmap(torch.sin)(weight),
    ]
    seen = []
    for step, read in enumerate(reads):
        optimizer.zero_grad()
        run.backward(run.losses(model, step))
        optimizer.step()
        seen.append(read().detach())
    return seen


@scenario()
def every_way_to_change_weights_between_steps_takes_effect(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    weight = model[0].weight
    assert isinstance(weight, nn.Parameter)

    def after_evaluating() -> None:
        with torch.no_grad():
            model(run.batch(0, 0))
        weight.data[0, 0] = 1

    def through_another_library() -> None:
        if weight.is_cpu:
            weight.detach().numpy().fill(0.1)
        else:
            torch.from_dlpack(weight.detach()).fill_(0.1)

    changes: list[Callable[[], Any]] = [
        *[lambda: None] * 3,  # past the steps in which all weights are compared anyway
        lambda: weight.data.clamp_(-0.2, 0.2),
        lambda: torch.no_grad()(weight.mul_)(2),
        lambda: setattr(weight, "data", weight.data + 0.1),
        through_another_library,
        after_evaluating,
        lambda: nn.init.eye_(weight),
        lambda: None,
    ]
    seen = []
    for step, change in enumerate(changes):
        for repeat in range(2):
            optimizer.zero_grad()
            run.backward(run.losses(model, 2 * step + repeat))
            optimizer.step()
            if repeat == 0:
                seen.append(model[2].bias.detach().clone())  # depends on all that went before
        change()
    return seen, weights(model)


@scenario()
def a_layer_masks_its_weights_in_every_forward(run: Run) -> Any:
    def mask(layer: nn.Linear, _: object) -> None:
        layer.weight.data[:, 0] = 0

    model = perceptron(run.device)
    model[0].register_forward_pre_hook(mask)
    return run.train(model, run.wrap(sgd(model.parameters()), model), range(8))


@scenario()
def a_scripted_layer_gets_new_weights(run: Run) -> Any:
    model = nn.Sequential(torch.jit.script(perceptron(run.device)), nn.Linear(3, 2))
    with torch.jit.optimized_execution(False):  # its fuser would need CUDA's compiler
        return trained(run, model)


@scenario("workers")
def two_models_are_trained_against_each_other(run: Run) -> Any:
    generator, critic = perceptron(run.device), nn.Linear(3, 1).to(run.device)
    first = run.wrap(sgd(generator.parameters()), generator)
    second = run.wrap(sgd(critic.parameters()), critic)

    def judged(step: int, detached: bool, rank: int) -> torch.Tensor:
        made = generator(run.batch(rank, step))
        return error(critic(made.detach() if detached else -made))

    for step in range(3):
        for optimizer in (second, first):
            optimizer.zero_grad()
            run.backward(partial(judged, step, optimizer is second))
            optimizer.step()
    return weights(generator), weights(critic)
