"""Trains with DistributedOptimizer, and again as all workers' replicas in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn

from paceline import UsageError, kvstore
from paceline.torch import DistributedOptimizer, LocalSteps

PERIOD, STEPS = 3, 9
CHOICE = LocalSteps(PERIOD, streams=False, outer_lr=0.7, outer_momentum=0.9)
store = kvstore.create()


class Network(nn.Module):
    """With tied, frozen and unused weights, in channels_last and with running statistics."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(2, 4, 2, bias=False), nn.BatchNorm2d(4), nn.Flatten())
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last.weight = self.first.weight
        self.register_buffer("mask", torch.tensor([0, float("-inf")]))
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.last(self.first(self.frozen(self.image(images))).tanh())


def loss_of(model, rank, number, size=4):
    generator = torch.Generator().manual_seed(1000 * rank + number)
    images = torch.randn(size, 2, 2, 2, generator=generator).to(model.last.weight)
    return (model(images) - 1).float().square().mean()


def plain(model, optimizer, rank):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    for step in range(STEPS):
        optimizer.zero_grad()
        for part in range(2):
            loss_of(model, rank, 2 * step + part).backward()
        if not isinstance(optimizer, DistributedOptimizer):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        yield


def scaled(model, optimizer, rank):
    """Worker 1 overflows in a step that ends a period, and in its very first."""
    scaler = torch.amp.GradScaler("cpu", 4.0)
    for step in range(STEPS):
        optimizer.zero_grad()
        overflows = rank == 1 and step in (0, 5)
        scaler.scale(loss_of(model, rank, step) * (float("inf") if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        yield
    assert scaler.get_scale() == (1 if rank == 1 else 4)


def with_closure(model, optimizer, rank):
    """Its batches differ in size, and so do the workers' weights in the mean."""
    for step in range(STEPS):

        def closure(step=step):
            optimizer.zero_grad()
            (loss := loss_of(model, rank, step, 4 + 4 * rank)).backward()
            return loss

        optimizer.step(closure)
        yield


def diloco(start, make_optimizer, loop, weights):
    shared = copy.deepcopy(start)
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
    replicas = [copy.deepcopy(start) for _ in weights]
    loops = [loop(each, make_optimizer(each), rank) for rank, each in enumerate(replicas)]

    def mean(tensors):
        return sum(w * each.detach() for w, each in zip(weights, tensors, strict=True)) / sum(
            weights
        )

    for step, _ in enumerate(zip(*loops, strict=True), 1):
        if step % PERIOD == 0:
            for name, parameter in shared.named_parameters():
                parameter.grad = parameter.detach() - mean(r.get_parameter(name) for r in replicas)
            outer.step()
            for name in ("image.1.running_mean", "image.1.running_var"):
                shared.get_buffer(name).copy_(mean(each.get_buffer(name) for each in replicas))
            shared.image[1].num_batches_tracked.copy_(replicas[0].image[1].num_batches_tracked)
            for each in replicas:
                each.load_state_dict(shared.state_dict())
    return shared


def new_model(seed=None):
    torch.manual_seed(store.rank if seed is None else seed)
    return Network()


def require_equal_on_all(model):
    values = torch.cat([each.double().flatten() for each in model.state_dict().values()])
    store.broadcast_bytes("weights", firsts := values.clone()).wait()
    assert torch.equal(values, firsts)


def require_diloco(make_optimizer, loop, weights=(1, 1), **options):
    model = new_model()
    optimizer = DistributedOptimizer(make_optimizer(model), model, local_steps=CHOICE, **options)
    for _ in loop(model, optimizer, store.rank):
        pass
    optimizer.close()
    expected = diloco(new_model(0), make_optimizer, loop, weights[: store.num_workers])
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)
    assert not torch.allclose(model.first.weight, new_model(0).first.weight, atol=1e-2)
    require_equal_on_all(model)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, 0.5)


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, store.rank, step).backward()
        optimizer.step()


def parameters_thaw_and_freeze():
    model = new_model()
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    train(model, optimizer, 4)
    model.frozen.requires_grad_(True)
    train(model, optimizer, 4)
    optimizer.synchronize()
    require_equal_on_all(model)
    assert not torch.equal(model.frozen.weight, new_model(0).frozen.weight)
    kept = model.frozen.requires_grad_(False).weight.clone()
    train(model, optimizer, 2 * PERIOD + 1)
    assert torch.equal(model.frozen.weight, kept)  # the outer momentum has not moved it on
    model.image.requires_grad_(False)  # with the copies apart
    train(model, optimizer, 2 * PERIOD)
    kept = model.image[0].weight.clone()
    train(model, optimizer, 2 * PERIOD)
    assert torch.equal(model.image[0].weight, kept)
    optimizer.close()
    require_equal_on_all(model)


def loaded_weights_are_not_taken_for_progress():
    model, other = new_model(), new_model(7)
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    for steps, settles in ((0, False), (4, False), (4, True)):
        optimizer.param_groups[0]["lr"] = 0.05
        train(model, optimizer, steps)
        if settles:
            optimizer.synchronize()
        model.load_state_dict(other.state_dict())
        optimizer.param_groups[0]["lr"] = 0
        if steps and not settles:
            with pytest.raises(UsageError, match=r"load_state_dict.*\n.*optimizer.synchronize"):
                train(model, optimizer, 1)
            optimizer.synchronize()
        train(model, optimizer, 2 * PERIOD)
        assert torch.equal(model.first.weight, other.first.weight), (steps, settles)
    optimizer.close()


def one_worker_may_load_before_all_settle():
    model, other = new_model(), new_model(7)
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    train(model, optimizer, PERIOD + 1)
    if store.rank == 0:
        model.load_state_dict({"first.bias": other.first.bias}, strict=False)
    optimizer.close()
    assert torch.equal(model.first.bias, other.first.bias)


def swapped_weights_are_kept_as_they_are():
    model, other = new_model(), new_model(7)
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    train(model, optimizer, PERIOD + 1)
    if store.rank == 0:
        for own, average in zip(model.parameters(), other.parameters(), strict=True):
            own.data.copy_(average)
    optimizer.close()
    assert torch.equal(model.first.weight, other.first.weight)


def a_decay_by_hand_is_progress():
    model = new_model()
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    for _ in range(PERIOD + 1):
        train(model, optimizer, 1)
        for each in optimizer.param_groups[0]["params"]:
            each.data.mul_(0.99 if each.requires_grad else 1)
    own = model.first.weight.clone()
    optimizer.close()
    assert not torch.equal(model.first.weight, own)
    require_equal_on_all(model)


def narrow_weights_follow_wide_ones():
    ends = []
    for dtype in (torch.float32, torch.bfloat16):
        model = new_model().bfloat16().to(dtype)
        optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
        train(model, optimizer, STEPS + 1)
        optimizer.close()
        require_equal_on_all(model)
        assert torch.equal(model.unused.weight.bfloat16(), new_model(0).unused.weight.bfloat16())
        ends.append(model.last.bias.float())
    torch.testing.assert_close(*ends, rtol=0, atol=0.05)


def the_optimizer_that_steps_most_often_counts():
    model = new_model()
    seldom, often = (
        DistributedOptimizer(sgd(part), model, local_steps=CHOICE)
        for part in (model.image, model.first)
    )
    equal_after = []
    for step in range(12):
        model.zero_grad()
        loss_of(model, store.rank, step).backward()
        for each in (seldom, often) if step == 0 else (often,):
            each.step()
        store.broadcast_bytes("bias", firsts := model.first.bias.detach().clone()).wait()
        equal_after += [step] * torch.equal(firsts, model.first.bias)
    assert store.rank == 0 or equal_after == [2, 5, 8, 11], equal_after
    seldom.close()
    often.close()


def a_script_that_just_ends_leaves_the_shared_weights():
    model = new_model()
    optimizer = DistributedOptimizer(sgd(model), model, local_steps=CHOICE)
    train(model, optimizer, PERIOD - 1)
    store.before_close(lambda: print("LAST BIAS", model.last.bias.tolist(), flush=True))


require_diloco(adamw, plain, max_grad_norm=0.5)
require_diloco(sgd, scaled)
require_diloco(sgd, with_closure, weights=(1, 2))
parameters_thaw_and_freeze()
loaded_weights_are_not_taken_for_progress()
one_worker_may_load_before_all_settle()
swapped_weights_are_kept_as_they_are()
a_decay_by_hand_is_progress()
narrow_weights_follow_wide_ones()
the_optimizer_that_steps_most_often_counts()
a_script_that_just_ends_leaves_the_shared_weights()
