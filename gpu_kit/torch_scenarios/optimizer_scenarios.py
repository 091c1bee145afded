"""What scripts do with their optimizers and gradients."""

import copy
import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn, optim
from torch.optim import Optimizer

from gpu_kit.torch_scenarios.pieces import error, perceptron, saved, sgd, weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario

Factory = Callable[[Iterable[Any]], Optimizer]

# Older releases of PyTorch lack that argument.
_DECOUPLED: dict[str, Any] = dict.fromkeys(
    {"decoupled_weight_decay"} & inspect.signature(optim.Adam).parameters.keys(), True
)
# A large epsilon tells PyTorch's Adam from MXNet's.
SERVED: list[Factory] = [
    partial(optim.SGD, lr=0.1),
    sgd,
    partial(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    partial(optim.SGD, lr=0.01, momentum=0.5, weight_decay=0.1, maximize=True),
    partial(optim.Adam, lr=0.05, eps=0.01, weight_decay=0.1),
    partial(optim.Adam, lr=torch.tensor(0.05), eps=0.01, betas=(0.7, 0.9), maximize=True),
    partial(optim.Adam, lr=0.05, eps=0.01, weight_decay=0.1, **_DECOUPLED),
    partial(optim.AdamW, lr=0.05, eps=0.01, weight_decay=0.1, fused=True),
]


def trained_with(run: Run, factory: Factory) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(factory(model.parameters()), model)
    untrained = optimizer.state_dict()["state"]
    return untrained, run.train(model, optimizer, range(4)), optimizer.state_dict()["state"]


@scenario()
def sgd_adam_and_adamw_give_pytorchs_weights_and_state(run: Run) -> Any:
    return [trained_with(run, factory) for factory in SERVED]


@scenario("workers")
def any_optimizer_runs_on_the_workers(run: Run) -> Any:
    others: list[Factory] = [optim.RMSprop, optim.Adagrad, partial(optim.Adam, amsgrad=True)]
    return [trained_with(run, factory) for factory in others]


@scenario()
def groups_follow_schedulers_made_before_or_after_the_wrapping(run: Run) -> Any:
    model = perceptron(run.device)
    groups = [{"params": model[0].parameters(), "lr": 0.3}, {"params": [model[2].weight]}]
    own = sgd(groups)
    earlier = optim.lr_scheduler.ExponentialLR(own, 0.7)
    optimizer = run.wrap(own, model)
    for step in range(3):
        run.train(model, optimizer, [step])
        earlier.step()
    optimizer.add_param_group({"params": model[2].bias, "weight_decay": 0})
    later = optim.lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=6)  # also cycles momentum
    for step in range(3, 7):
        run.train(model, optimizer, [step])
        later.step()
    return weights(model)


@scenario()
def gradients_accumulate_under_no_sync(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for step in range(4):
        optimizer.zero_grad()
        with run.no_sync(optimizer):
            run.backward(run.losses(model, 10 + step))
            run.backward(run.losses(model, 20 + step))
        if step != 2:
            run.backward(run.losses(model, step))
        optimizer.step()
    return weights(model)


@scenario("workers", "local_gradients")
def gradients_accumulate_without_no_sync_and_steps_are_skipped(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for step in range(4):
        run.backward(run.losses(model, step))
        run.backward(run.losses(model, 10 + step))
        if step != 2:
            optimizer.step()
        model.zero_grad(set_to_none=False)
    return weights(model)


@scenario("workers")
def clipping_sees_the_mean_and_old_gradients_keep_their_values(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model[0].parameters()), model)
    seen = []
    for step in range(4):
        model.zero_grad()
        run.backward(run.losses(model, step))
        seen.append((nn.utils.clip_grad_norm_(model.parameters(), 0.05), model[0].weight.grad))
        optimizer.step()
    return seen, weights(model)


def _scales_of_six_steps(
    run: Run, optimizer: Optimizer, scaler: Any, scaled: Callable[[int, int], torch.Tensor]
) -> list[float]:
    """`scaled` gives the scaled loss of a step and a rank."""
    scales = []
    for step in range(6):
        optimizer.zero_grad()
        run.backward(partial(scaled, step))
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@scenario()
def an_overflow_on_one_worker_makes_all_scalers_skip(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(optim.AdamW(model.parameters(), 0.05, eps=0.01, fused=True), model)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024, growth_interval=2)

    def scaled(step: int, rank: int) -> torch.Tensor:
        overflows = (step, rank) in ((0, 0), (3, run.workers - 1))
        return scaler.scale(error(model(run.batch(rank, step))) * (1e38 if overflows else 1))

    scales = _scales_of_six_steps(run, optimizer, scaler, scaled)
    assert scales == [512, 512, 1024, 512, 512, 1024]
    return weights(model)


@scenario(tolerance=2e-3)
def gradscaler_backs_off_when_float16_overflows_on_one_worker(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=1024)

    def scaled(step: int, rank: int) -> torch.Tensor:
        with torch.autocast(run.device.type, torch.float16):
            output = model(run.batch(rank, step))
        # Labels that are far off give a finite loss, and gradients beyond float16's range.
        offset = 1e5 if (step, rank) in ((1, run.workers - 1), (3, 0)) else 0
        return scaler.scale(error(output.float() + offset))

    scales = _scales_of_six_steps(run, optimizer, scaler, scaled)
    assert scales == [1024, 512, 512, 256, 256, 256], scales
    return weights(model)


@scenario()
def a_closure_and_the_step_hooks_run(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    optimizer.register_step_post_hook(lambda *_: calls.append(2))

    def closure(step: int) -> Any:
        optimizer.zero_grad()
        return run.backward(run.losses(model, step))

    for step in range(3):
        assert optimizer.step(partial(closure, step)) > 0
    return calls, weights(model)


@scenario("workers", tolerance=1e-3)
def a_line_search_sees_the_mean_loss(run: Run) -> Any:
    model = nn.Linear(4, 3).to(run.device)
    own = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    optimizer = run.wrap(own, model)

    def closure() -> Any:
        optimizer.zero_grad()
        return run.backward(run.losses(model, 0))

    return optimizer.step(closure), weights(model)


@scenario()
def training_goes_back_to_a_saved_state(run: Run) -> Any:
    results = []
    for factory in (SERVED[1], SERVED[4]):
        model = perceptron(run.device)
        optimizer = run.wrap(factory(model.parameters()), model)
        states = []
        for step in range(3):
            states.append(saved((model.state_dict(), optimizer.state_dict())))
            run.train(model, optimizer, [step])
        for model_state, optimizer_state in (states[2], states[0]):
            model.load_state_dict(model_state)
            optimizer.load_state_dict(optimizer_state)
            results.append(copy.deepcopy(optimizer.state_dict()["state"]))
            results.append(run.train(model, optimizer, range(5, 8)))
    return results


def handed_over(run: Run, factory: Factory, dtype: torch.dtype) -> Any:
    model = perceptron(run.device).to(dtype)
    model.register_forward_pre_hook(lambda _, arguments: arguments[0].to(dtype))
    own = factory(model.parameters())
    first = run.wrap(own, model)
    run.train(model, first, range(2))
    run.close(first)
    own.zero_grad()
    error(model(run.batch(0, 9))).backward()
    own.step()
    return run.train(model, run.wrap(own, model), range(2, 5))


@scenario()
def state_passes_to_and_from_a_plain_optimizer(run: Run) -> Any:
    return [handed_over(run, factory, torch.float32) for factory in (SERVED[4], SERVED[7])]


@scenario("servers", tolerance=3e-2)
def state_of_bfloat16_parameters_passes_to_a_plain_optimizer(run: Run) -> Any:
    return handed_over(run, SERVED[4], torch.bfloat16)


@scenario()
def two_optimizers_share_a_model(run: Run) -> Any:
    model = perceptron(run.device)
    first = run.wrap(sgd(model[0].parameters()), model)
    second = run.wrap(SERVED[4](model[2].parameters()), model)
    for step in range(4):
        model.zero_grad()
        run.backward(run.losses(model, step))
        first.step()
        second.step()
    return weights(model)


@scenario()
def the_parameters_of_a_plain_optimizer_get_the_mean_too(run: Run) -> Any:
    model = perceptron(run.device)
    plain = optim.RMSprop(model[0].parameters(), 0.01, eps=0.01)
    optimizer = run.wrap(SERVED[4](model[2].parameters()), model)
    for step in range(4):
        model.zero_grad()
        run.backward(run.losses(model, step))
        for each in (optimizer, plain) if step % 2 else (plain, optimizer):
            each.step()
    return weights(model)


@scenario()
def a_plain_optimizer_steps_first_with_gradients_that_only_others_have(run: Run) -> Any:
    model = perceptron(run.device)
    plain = sgd(model[2].parameters())
    optimizer = run.wrap(sgd(model[0].parameters()), model)

    def loss(step: int, rank: int) -> torch.Tensor:
        return error((model if rank == step else model[0])(run.batch(rank, step)))

    for step in range(2):
        model.zero_grad()
        run.backward(partial(loss, step))
        plain.step()
        optimizer.step()
    return weights(model)


@scenario()
def workers_reach_different_models_in_different_orders(run: Run) -> Any:
    models, choices = [nn.Linear(4, 4).to(run.device) for _ in range(3)], random.Random(0)
    optimizers = [run.wrap(sgd(model.parameters()), model) for model in models]
    for step in range(10):
        paths = [choices.sample(models, choices.randrange(4)) for _ in run.ranks]
        losses = {
            rank: error(nn.Sequential(*path)(run.batch(rank, step)))
            for rank, path in enumerate(paths)
            if path
        }
        run.backward(losses.get)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [weights(model) for model in models]


@scenario("workers")
def a_closure_returns_no_loss_on_some_workers_or_more_than_a_loss(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer: Any = run.wrap(sgd(model.parameters()), model)

    def closure(step: int) -> Any:
        optimizer.zero_grad()
        loss = run.backward(lambda rank: run.losses(model, step)(rank) if rank == step else None)
        return (loss, "more") if step == 0 else loss if loss > 0 else None

    assert optimizer.step(partial(closure, 0))[1] == "more"
    for step in (1, 2):
        optimizer.step(partial(closure, step))
    return weights(model)


@scenario("workers")
def gradients_are_detached_in_place_and_the_state_is_replaced(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for step in range(3):
        run.backward(run.losses(model, step))
        optimizer.step()
        optimizer.state = defaultdict(dict)
        for parameter in model.parameters():
            parameter.grad.detach_().zero_()
    return weights(model)


def _wide_layers(run: Run, count: int) -> nn.ModuleList:
    """Each fills a bucket, which can then leave while backward goes on."""
    return nn.ModuleList(nn.Linear(512, 512) for _ in range(count)).to(run.device)


@scenario()
def hooks_change_a_gradient_before_it_leaves(run: Run) -> Any:
    """In the reference, the hook on a tensor does to each worker's gradient what these do."""

    def clip(parameter: torch.Tensor) -> None:
        assert isinstance(run, WorkerRun) and parameter.grad is not None
        run.store.wait_all()  # a gradient that had left too early would be the mean by now
        parameter.grad.clamp_(-1e-3, 1e-3)

    model = nn.Sequential(*_wide_layers(run, 3))
    optimizer = run.wrap(sgd(model.parameters()), model)
    limit = 1e-3 / run.workers
    for parameter in model.parameters():
        if isinstance(run, WorkerRun):
            parameter.register_post_accumulate_grad_hook(clip)
        else:
            parameter.register_hook(lambda own: own.clamp(-limit, limit))
    return run.train(model, optimizer, range(3), 5, 512)


@scenario("workers", "servers")
def workers_fill_different_buckets_in_different_orders(run: Run) -> Any:
    model, choices = _wide_layers(run, 4), random.Random(0)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for step in range(10):
        paths = [choices.sample(list(model), choices.randrange(5)) for _ in run.ranks]
        losses = {
            rank: error(nn.Sequential(*path)(run.batch(rank, step, 2, 512)))
            for rank, path in enumerate(paths)
            if path
        }
        optimizer.zero_grad()
        run.backward(losses.get)
        optimizer.step()
    return weights(model)


@scenario("workers")
def gradients_that_are_set_by_hand_are_averaged(run: Run) -> Any:
    model = perceptron(run.device)
    optimizers = [run.wrap(sgd(layer.parameters()), model) for layer in (model[0], model[2])]

    def gradient(step: int, like: torch.Tensor) -> torch.Tensor:
        ranks = [run.store.rank] if isinstance(run, WorkerRun) else run.ranks
        return torch.stack([run.batch(rank, step, *like.shape) for rank in ranks]).mean(0)

    for step in range(3):
        for parameter in model.parameters():
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter)
            parameter.grad.data.copy_(gradient(step, parameter))
        optimizers[0].step()
        model[2].weight.grad.copy_(gradient(10 + step, model[2].weight))
        model[2].bias.grad = gradient(20 + step, model[2].bias)
        optimizers[1].step()
    return weights(model)


@scenario("workers")
def a_fused_optimizer_follows_a_later_change_of_memory_format(run: Run) -> Any:
    model = nn.Conv2d(3, 4, 3).to(run.device)
    optimizer = run.wrap(SERVED[7](model.parameters()), model)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return run.train(model, optimizer, range(3), 2, 3, 5, 5)


@scenario("workers", "servers")
def parameters_that_the_state_dict_lacks_or_converts_start_equal(run: Run) -> Any:
    class Shortened(nn.Sequential):
        def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
            state = super().state_dict(*arguments, **keywords)
            del state["0.weight"]
            return state | {"2.weight": state["2.weight"].half()}

    model = Shortened(*perceptron(run.device))
    optimizer = run.wrap(sgd(model.parameters()), model)
    run.train(model, optimizer, range(2))
    run.close(optimizer)
    run.wrap(sgd(model.parameters()), model)
    return [parameter.detach() for parameter in model.parameters()]


@scenario()
def random_subsets_of_the_parameters_are_used_and_frozen(run: Run) -> Any:
    results = []
    for seed, factory in enumerate((SERVED[1], SERVED[4], SERVED[1])):
        model = nn.ModuleList(nn.Linear(4, 3) for _ in range(5)).to(run.device)
        model[4].requires_grad_(False)
        optimizer = run.wrap(factory(model.parameters()), model)
        choices = random.Random(seed)
        for step in range(12):
            optimizer.zero_grad(set_to_none=seed != 2)
            model[choices.randrange(5)].requires_grad_(choices.random() < 0.7)
            trainable = [layer for layer in model if layer.weight.requires_grad]
            terms = {
                rank: [
                    error(x(run.batch(rank, step))) for x in trainable if choices.random() < 0.35
                ]
                for rank in range(run.workers)
            }
            sums = {rank: torch.stack(parts).sum() for rank, parts in terms.items() if parts}
            run.backward(sums.get)
            optimizer.step()
        results.append((weights(model), optimizer.state_dict()["state"]))
    return results
