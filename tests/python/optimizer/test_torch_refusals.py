"""What a mode cannot support is refused by name. These run in one process, without a job."""

import copy
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch
from torch import nn, optim

from gpu_kit.torch_scenarios import pieces
from gpu_kit.torch_scenarios.pieces import error, sgd, weights
from lagging_device import needs_overlap
from paceline import UsageError, kvstore
from paceline.kvstore import KVStore
from paceline.torch import DistributedOptimizer

DEVICE = torch.device("cpu")  # or as --device says


@pytest.fixture(autouse=True)
def on_device(device: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(globals(), "DEVICE", torch.device(device))


def perceptron() -> nn.Sequential:
    return pieces.perceptron(DEVICE)


def batch() -> torch.Tensor:
    return torch.randn(5, 4, device=DEVICE)


@pytest.fixture
def store() -> Iterator[KVStore]:
    with kvstore.create("local") as store:
        yield store


class Served:
    """A model whose update runs on the store."""

    def __init__(self, store: KVStore, steps: int, **options: Any) -> None:
        self.model = perceptron()
        self.weight: Any = self.model[0].weight
        self.own = sgd(self.model.parameters())
        self.optimizer = DistributedOptimizer(
            self.own, self.model, update="servers", store=store, **options
        )
        for _ in range(steps):
            self.backward()
            self.optimizer.step()

    def backward(self) -> None:
        error(self.model(batch())).backward()  # type: ignore[no-untyped-call]


def unscale(served: Served) -> None:
    scaler = torch.amp.GradScaler(served.weight.device.type)
    scaler.scale(served.weight.new_ones(1))
    scaler.step(served.own)


BEFORE_STEP: dict[str, tuple[Callable[[Served], object], str]] = {
    "clip": (
        lambda s: nn.utils.clip_grad_norm_(s.model.parameters(), 1),
        "\n.*pass max_grad_norm=",
    ),
    "clamp": (lambda s: s.weight.grad.data.clamp_(-1, 1), "'0.weight'.*clipped or changed"),
    "read": (lambda s: s.weight.grad.norm(), "cannot be read"),
    "replace": (
        lambda s: setattr(s.weight, "grad", torch.ones_like(s.weight)),
        "'0.weight' was replaced",
    ),
    "clear": (lambda s: s.optimizer.zero_grad(), "replaced or cleared"),
    "accumulate": (Served.backward, "second gradient.*\n.*no_sync"),
    "skip": (lambda s: (s.model.zero_grad(), s.backward()), "second gradient"),
    "scale": (unscale, "Give the GradScaler the DistributedOptimizer"),
    "decay": (lambda s: torch.no_grad()(s.weight.mul_)(0.9), "'0.weight' was changed between"),
    "bypass": (lambda s: s.own.step(), "Call that of the DistributedOptimizer"),
}
ONCE_PUSHED: dict[str, tuple[Callable[[Served], object], str]] = {
    "rate": (lambda s: s.optimizer.param_groups[0].update(lr=1), "learning rate.*changed between"),
    "save": (lambda s: s.optimizer.state_dict(), r"state_dict\(\) cannot come between"),
}


@pytest.mark.parametrize(
    ("misuse", "steps"),
    [*((name, steps) for name in BEFORE_STEP for steps in (0, 3)), *((n, 3) for n in ONCE_PUSHED)],
)
def test_a_sent_gradient_cannot_be_taken_back(store: KVStore, misuse: str, steps: int) -> None:
    act, message = {**BEFORE_STEP, **ONCE_PUSHED}[misuse]
    served = Served(store, steps)
    before = weights(served.model)
    served.backward()
    with pytest.raises(UsageError, match=message):
        act(served)
        served.optimizer.step()
    if misuse != "decay":
        torch.testing.assert_close(weights(served.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [0, -1.0, float("nan"), "1", True])
def test_max_grad_norm_is_a_number_above_zero(store: KVStore, limit: object) -> None:
    with pytest.raises(UsageError, match="max_grad_norm must be above 0"):
        Served(store, 0, max_grad_norm=limit)


def test_a_scaled_step_that_bypasses_its_scaler_may_not_overflow(store: KVStore) -> None:
    served = Served(store, 2)
    before = weights(served.model)
    scaler = torch.amp.GradScaler(DEVICE.type)
    scaler.scale(error(served.model(batch())) + served.weight.sum() * 1e38).backward()
    with pytest.raises(kvstore.Error, match=r"step 2 have a NaN.*\n.*scaler.step"):
        served.optimizer.step()
    served.optimizer.close()
    torch.testing.assert_close(weights(served.model), before, rtol=0, atol=0)


def test_a_loss_scale_that_falls_to_nothing_is_told_as_divergence(store: KVStore) -> None:
    served = Served(store, 2)
    before = weights(served.model)
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=2.0**-120)
    with pytest.raises(kvstore.Error, match=r"training has diverged.\n  Lower the learning rate"):
        for _ in range(10):
            scaler.scale(error(served.model(batch())) * torch.nan).backward()
            scaler.step(served.optimizer)
            scaler.update()
    served.optimizer.close()
    torch.testing.assert_close(weights(served.model), before, rtol=0, atol=0)


def test_a_script_that_cannot_resume_is_refused_before_its_scaler_commits(
    store: KVStore, monkeypatch: pytest.MonkeyPatch
) -> None:
    served = Served(store, 0)
    before = weights(served.model)
    monkeypatch.setattr(KVStore, "checkpoint_option", "--checkpoint-steps")
    scaler = torch.amp.GradScaler(DEVICE.type, init_scale=4)
    scaler.scale(error(served.model(batch()))).backward()
    with pytest.raises(UsageError, match="needs a script that can resume"):
        scaler.step(served.optimizer)
    served.optimizer.close()
    torch.testing.assert_close(weights(served.model), before, rtol=0, atol=0)


@pytest.mark.parametrize("update", ["workers", "servers"])
def test_a_gradient_whose_square_overflows_float32_is_clipped(store: KVStore, update: Any) -> None:
    model = nn.Linear(4, 1, bias=False, device=DEVICE)
    nn.init.zeros_(model.weight)
    own = optim.SGD(model.parameters(), 1)
    optimizer = DistributedOptimizer(own, model, update=update, store=store, max_grad_norm=2)
    assert optimizer.grad_norm is None
    (model.weight.sum() * 1e30).backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(2e30)
    assert model.weight.tolist() == [pytest.approx([-1] * 4)]


def test_an_unmarked_write_before_step_is_found_in_the_first_steps(store: KVStore) -> None:
    served = Served(store, 1)
    served.backward()
    served.weight.data.mul_(0.9)
    with pytest.raises(UsageError, match="was changed between backward"):
        served.optimizer.step()


@needs_overlap
def test_a_layer_waits_only_for_its_own_weights(store: KVStore) -> None:
    served = Served(store, 1, overlap_forward=True)
    served.optimizer.zero_grad()
    served.model[0](batch())
    arrived = [type(parameter) is nn.Parameter for parameter in served.model.parameters()]
    assert arrived == [True, True, False, False]
    served.optimizer.synchronize()
    assert all(type(parameter) is nn.Parameter for parameter in served.model.parameters())


@needs_overlap
def test_weights_read_behind_the_back_of_pytorch_are_noticed(store: KVStore) -> None:
    served = Served(store, 1, overlap_forward=True)
    with torch._C.DisableTorchFunctionSubclass():  # as a C++ extension would
        loss = served.weight.square().sum()
    with pytest.raises(UsageError, match=r"weights of before the last step"):
        loss.backward()


def test_the_inner_optimizer_has_no_state_to_save_or_load(store: KVStore) -> None:
    served = Served(store, 1)
    state = served.optimizer.state_dict()
    with pytest.raises(UsageError, match=r"^state_dict\(\) was called on the optimizer inside"):
        served.own.state_dict()
    with pytest.raises(UsageError, match=r"^load_state_dict\(\) was called"):
        served.own.load_state_dict(state)
    served.optimizer.close()
    torch.testing.assert_close(served.own.state_dict()["state"], state["state"])


def test_groups_may_be_replaced_but_not_regrouped(store: KVStore) -> None:
    served = Served(store, 1)
    (group,) = served.optimizer.param_groups
    served.optimizer.param_groups = [{**group, "lr": 0.5}]
    assert served.own.param_groups[0]["lr"] == 0.5
    with pytest.raises(UsageError, match="cannot be regrouped"):
        served.optimizer.param_groups = [{**group, "params": [served.weight]}]


class Tweaked(optim.SGD):
    pass


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (optim.RMSprop, "RMSprop"),
        (Tweaked, "Tweaked"),
        (lambda parameters: optim.SGD(parameters, momentum=0.9, dampening=0.1), "SGD with damp"),
        (lambda parameters: optim.AdamW(parameters, amsgrad=True), "AdamW with amsgrad"),
    ],
)
def test_servers_refuse_other_optimizers(store: KVStore, factory: Any, name: str) -> None:
    model = perceptron()
    with pytest.raises(UsageError, match=f"servers cannot run {name}"):
        DistributedOptimizer(factory(model.parameters()), model, update="servers", store=store)


def test_wrong_arguments_are_named(store: KVStore) -> None:
    def refuse(message: str, model: Any, own: Any = None, **options: Any) -> None:
        with pytest.raises((UsageError, TypeError), match=message):
            DistributedOptimizer(own or sgd(model.parameters()), model, store=store, **options)

    refuse("'0.weight' is torch.float64", perceptron().double())
    refuse("'weight' has no values yet", nn.LazyLinear(3))
    refuse("not 'server'", perceptron(), update="server")
    refuse("local_gradients=True needs", perceptron(), local_gradients=True)
    refuse("overlap_forward=True needs", perceptron(), overlap_forward=True)
    refuse("must be a torch.optim.Optimizer, not Sequential", perceptron(), perceptron())
    refuse(r"shape \(7,\) that was no parameter", perceptron(), sgd([nn.Parameter(torch.ones(7))]))
    served = Served(store, 1)
    refuse("is a DistributedOptimizer already", served.model, served.optimizer)
    refuse("updates this model on the servers", served.model)
    refuse("updates '0.weight' on the servers", served.model, update="servers")
    refuse("shares some of its parameters", served.model[0])
    with pytest.raises(UsageError, match="no parameter of the model"):
        served.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    with pytest.raises(UsageError, match="state lies on the servers"):
        len(served.optimizer.state)
    with pytest.raises(UsageError, match="state lies on the servers"):
        served.optimizer.state = {}
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="save its state_dict"):
            duplicate(served.optimizer)
    # None of that has cost anything.
    served.backward()
    served.optimizer.step()
    served.optimizer.state.items()
    with pytest.raises(UsageError, match="state lies on the servers"):
        served.optimizer.step()
    served.optimizer.close()
    assert len(served.own.state) == 4
    DistributedOptimizer(served.own, served.model, store=store).close()
    with pytest.raises(UsageError, match="is closed"):
        served.optimizer.step()


@pytest.mark.parametrize("update", ["workers", "servers"])
def test_a_parameter_that_is_slipped_into_the_optimizer_is_refused(
    store: KVStore, update: Any
) -> None:
    model = perceptron()
    own = sgd(model.parameters())
    optimizer = DistributedOptimizer(own, model, update=update, store=store)
    model.append(nn.Linear(3, 2, device=DEVICE))
    own.add_param_group({"params": model[3].parameters()})
    with pytest.raises(UsageError, match=r"shape \(2, 3\) that was no parameter"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_a_gradient_with_a_graph_is_refused(store: KVStore) -> None:
    served = Served(store, 0)
    with pytest.raises(UsageError, match="create_graph=True"):
        error(served.model(batch())).backward(create_graph=True)


def test_a_float64_parameter_is_refused_once_it_is_unfrozen(store: KVStore) -> None:
    model = perceptron().double().requires_grad_(False)
    optimizer = DistributedOptimizer(sgd(model.parameters()), model, update="servers", store=store)
    optimizer.step()
    model[2].bias.requires_grad_(True)
    with pytest.raises(UsageError, match=r"'2\.bias' is torch\.float64"):
        optimizer.step()
