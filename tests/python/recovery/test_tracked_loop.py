"""The tracked loop in one process, with checkpoints that a test keeps in memory."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from tracked_training import Counts, Recipe, train

from paceline import CannotResume, Error, kvstore
from paceline.kvstore import KVStore, Resumed, UsageError
from paceline.torch import DataLoader, DistributedOptimizer, Embedding


class Disk:
    """Stands in for the scheduler's part in checkpoints."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self.saved: list[tuple[Resumed, dict[str, bytearray]]] = []
        self.resumed: tuple[Resumed, dict[str, bytearray]] | None = None
        self._states: dict[str, bytearray] = defaultdict(bytearray)
        for name, value in {
            "checkpoints": True,
            "checkpoint_steps": 1,
            "stop_timeout": 1000,
            "resumed": property(lambda _: self.resumed and self.resumed[0]),
            "write_state": lambda _, name, data: self._states[name].extend(data.tobytes()),
            "read_state": lambda _, name, out: np.copyto(out, self.resumed[1][name]),
            "checkpoint": lambda _, step, text: self._save(step, text),
        }.items():
            monkeypatch.setattr(KVStore, name, value)

    def _save(self, step: int, text: str) -> None:
        states, self._states = self._states, defaultdict(bytearray)
        self.saved.append((Resumed(step, text, {n: len(s) for n, s in states.items()}), states))


@pytest.fixture(autouse=True)
def forget_earlier_scripts(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("paceline.torch._scalers._seen.scaler", None)
    monkeypatch.setattr("paceline.torch._job._jobs", {})


@pytest.fixture
def disk(monkeypatch: pytest.MonkeyPatch) -> Disk:
    return Disk(monkeypatch)


@pytest.fixture
def store() -> Iterator[KVStore]:
    with kvstore.create("local") as made:
        yield made


def run(recipe: Recipe) -> tuple[dict, list]:
    seen: list = []
    with kvstore.create("local") as store:
        return train(recipe, store, lambda *facts: seen.append(facts)), seen


def one_ahead(loader: DataLoader) -> Iterator[torch.Tensor]:
    batches = iter(loader)
    held = next(batches)
    for following in batches:
        yield held
        held = following
    yield held


def small(store: KVStore, samples: int = 8, **options):
    model = nn.Linear(1, 1)
    inner = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    optimizer = DistributedOptimizer(inner, model, store=store)
    loader = DataLoader(torch.arange(float(samples))[:, None], 2, **options)

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()

    return model, optimizer, loader, step


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"scales_loss": True}, {"accumulation": 2, "unfreezes_in_epoch": 1}, {"processes": 2}],
    ids=str,
)
def test_every_checkpoint_leads_to_the_same_end(disk: Disk, options: dict) -> None:
    recipe = Recipe(samples=18, **options)
    final, seen = run(recipe)
    checkpoints = list(disk.saved)
    assert len(checkpoints) >= 8
    for disk.resumed in checkpoints[:: 6 if recipe.processes else 1] + checkpoints[-1:]:
        again, rest = run(recipe)
        torch.testing.assert_close(again, final, rtol=0, atol=0)
        assert rest == seen[len(seen) - len(rest) :] and len(rest) < len(seen)
    assert rest == []


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("waits_for_validation", [True, False])
def test_code_around_the_batches_takes_effect_once(
    disk: Disk, monkeypatch: pytest.MonkeyPatch, waits_for_validation: bool
) -> None:
    monkeypatch.setattr(KVStore, "stop_timeout", 1000 * waits_for_validation)
    empty_epochs = []

    def script() -> list:
        torch.manual_seed(0)
        with kvstore.create("local") as store:
            model, optimizer, loader, step = small(store, shuffle=True)
            early, late = (torch.optim.lr_scheduler.ExponentialLR(optimizer, g) for g in (0.5, 0.9))
            optimizer.track(loader=loader, early=early, late=late)
            next(iter(loader))
            for last in (2, 4):
                for epoch in loader.epochs(last):
                    early.step()
                    model.train()
                    next(iter(loader), None)
                    batch = None
                    for batch in loader:
                        step(batch + torch.rand(1))
                        if (epoch, loader.index) == (2, 1):
                            break
                    empty_epochs.append(batch is None)
                    late.step()
                    model.eval()
                    assert sum(map(len, loader)) == 8
                model.bias.data.mul_(2 if last == 2 else 1)
            return [model.weight.item(), model.bias.item(), optimizer.param_groups[0]["lr"]]

    final = script()
    for checkpoint in list(disk.saved):
        disk.resumed = checkpoint
        assert script() == final
    assert any(empty_epochs) != waits_for_validation


def test_a_resume_reads_only_the_samples_that_are_left(disk: Disk) -> None:
    class Noting(list):
        def __getitem__(self, index):
            read.append(index)
            return torch.ones(1)

    for resumes in (False, True):
        disk.resumed, read = disk.saved[2] if resumes else None, []
        with kvstore.create("local") as store:
            _, optimizer, _, step = small(store)
            optimizer.track(loader=(loader := DataLoader(Noting(range(10)), 2)))
            for _ in loader.epochs(1):
                for batch in loader:
                    step(batch)
    assert read == [6, 7, 8, 9] and len(loader) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"width": 9}, r"'0.weight' is float32 of shape \(8, 6\) there, and .* \(9, 6\) here"),
        ({"samples": 19}, "the data set has 18 samples there, and 19 here"),
        ({"update": "servers"}, "AdamW on the workers, in sync mode there"),
    ],
)
def test_another_script_cannot_resume(disk: Disk, change: dict, cause: str) -> None:
    run(Recipe(samples=18, epochs=1))
    disk.resumed = disk.saved[1]
    with pytest.raises(CannotResume, match=cause):
        run(Recipe(**{"samples": 18, **change}))


def test_another_batch_size_goes_on_with_the_samples_that_are_left(disk: Disk) -> None:
    _, seen = run(Recipe(samples=18, epochs=1))
    disk.resumed = disk.saved[1]
    _, rest = run(Recipe(samples=18, epochs=1, batch_size=5))
    assert sorted(index for each in seen[:2] + rest for index in each[2]) == list(range(18))
    assert [len(each[2]) for each in rest] == [5, 5]


def test_a_sampler_with_a_hidden_source_of_order_cannot_resume(disk: Disk) -> None:
    def script(order: list[int]) -> None:
        with kvstore.create("local") as store:
            _, optimizer, loader, step = small(store, sampler=order)
            optimizer.track(loader=loader)
            for _ in loader.epochs(1):
                for batch in loader:
                    step(batch)

    script([0, 1, 2, 3])
    disk.resumed = disk.saved[0]
    with pytest.raises(CannotResume, match="epoch 0 has another order"):
        script([3, 2, 1, 0])


def test_a_resume_restores_the_rate_that_the_script_gave_a_table(disk: Disk) -> None:
    def rates() -> list[float]:
        with kvstore.create("local") as store:
            table, loader, seen = Embedding(4, 1, lr=8), DataLoader(torch.arange(4), 2), []
            optimizer = DistributedOptimizer(
                torch.optim.SGD(table.parameters()), table, store=store
            )
            optimizer.track(loader=loader)
            for _ in loader.epochs(3):
                table.lr /= 2
                for ids in loader:
                    table(ids).sum().backward()
                    optimizer.step()
                    seen.append(table.lr)
        return seen

    assert (whole := rates()) == [4, 4, 2, 2, 1, 1]
    for saved in list(disk.saved):
        disk.resumed = saved
        assert rates() == whole[saved[0].step :]


@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_second_optimizer_of_tables_must_be_tracked_if_its_rate_changes(
    store: KVStore, monkeypatch: pytest.MonkeyPatch, is_scheduled: bool
) -> None:
    monkeypatch.setattr(KVStore, "checkpoint_option", "--checkpoint-steps")
    model, loader = nn.Sequential(Embedding(4, 1), nn.Linear(1, 1)), DataLoader(torch.arange(4), 2)
    second, first = (torch.optim.SGD(each.parameters()) for each in model)
    optimizer = DistributedOptimizer(first, model, store=store)
    optimizer.track(loader=loader)
    if is_scheduled:
        optimizer.track(scheduler=torch.optim.lr_scheduler.StepLR(second, 1))
    with pytest.raises(UsageError, match="second_optimizer=") if is_scheduled else nullcontext():
        for _ in loader.epochs(1):
            for ids in loader:
                model(ids).sum().backward()
                optimizer.step()
                second.step()


def test_a_diverged_model_is_not_saved(disk: Disk) -> None:
    with pytest.raises(Error, match=r"'weight' has a NaN .* after step 2"):  # noqa: SIM117
        with kvstore.create("local") as store:
            _, optimizer, loader, step = small(store)
            optimizer.track(loader=loader)
            for _ in loader.epochs(1):
                for batch in loader:
                    step(batch * (torch.nan if loader.index == 1 else 1))
    assert [each.step for each, _ in disk.saved] == [1]


@pytest.mark.parametrize(
    ("flaw", "advice"),
    [
        ("untracked", r"optimizer.track\(loader=loader\)"),
        ("range", r"for epoch in loader.epochs\(n\)"),
        ("scheduler", r"optimizer.track\(scheduler=\.\.\.\)"),
        ("plateau", r"optimizer.track\(scheduler=\.\.\.\)"),
        ("ahead", "Iterate over the loader itself"),
        ("optimizer", r"optimizer.track\(second_optimizer=\.\.\.\)"),
    ],
)
@pytest.mark.parametrize("option", ["--resume", "--checkpoint-steps", ""])
def test_a_script_that_cannot_resume_refuses_only_the_options(
    store: KVStore, monkeypatch: pytest.MonkeyPatch, flaw: str, advice: str, option: str
) -> None:
    monkeypatch.setattr(KVStore, "checkpoint_option", option)
    model, optimizer, loader, step = small(store)
    if flaw != "untracked":
        optimizer.track(loader=loader)
    if flaw == "scheduler":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    _kept = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer) if flaw == "plateau" else None
    second = torch.optim.Adam([model.bias])
    steps = []

    def script() -> None:
        for _ in range(2) if flaw in ("untracked", "range") else loader.epochs(2):
            for batch in one_ahead(loader) if flaw == "ahead" else loader:
                steps.append(step(batch))
                if flaw == "optimizer":
                    second.step()

    if not option:
        script()
        assert len(steps) == 8
        return
    with pytest.raises(UsageError, match=f"(?s){option} needs a script that can resume.*{advice}"):
        script()
    assert len(steps) <= 2


@pytest.fixture
def warnings(disk: Disk, monkeypatch: pytest.MonkeyPatch) -> list[str]:
    given: list[str] = []
    monkeypatch.setattr(KVStore, "warn", lambda _, text: given.append(text))
    return given


@pytest.mark.parametrize("tracks", [True, False])
def test_a_plain_loop_over_the_loader_is_told_that_it_gets_no_checkpoints(
    warnings: list[str], store: KVStore, tracks: bool
) -> None:
    _, optimizer, loader, step = small(store)
    if tracks:
        optimizer.track(loader=loader)
    for _ in range(2):
        for batch in loader:
            step(batch)
    (warning,) = warnings
    assert "takes no checkpoints" in warning and "loader.epochs(n)" in warning


@pytest.mark.parametrize("holds", [True, False])
def test_a_tracked_object_of_the_script_hides_no_forgotten_scheduler(
    warnings: list[str], store: KVStore, holds: bool
) -> None:
    _, optimizer, loader, step = small(store)
    scheduler, counts = torch.optim.lr_scheduler.StepLR(optimizer, 1), Counts()
    counts.batches = [scheduler.state_dict()] if holds else 0
    optimizer.track(loader=loader, counts=counts)
    for _ in loader.epochs(1):
        for batch in loader:
            step(batch)
    assert ["track(scheduler=...)" in each for each in warnings] == [True] * (not holds)


def test_batch_norm_gets_no_single_sample_when_one_worker_resumes_for_two(
    disk: Disk, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(KVStore, "planned_workers", 2)
    _, seen = run(Recipe(samples=17, epochs=1))
    assert [len(each[2]) for each in seen] == [8, 8, 2]


def test_what_cannot_be_tracked_is_refused(disk: Disk, store: KVStore) -> None:
    _, optimizer, loader, _ = small(store)
    with pytest.raises(UsageError, match=r"optimizer.track\(loader=loader\)"):
        loader.epochs(1)
    with pytest.raises(UsageError, match="'loader' is not Paceline's DataLoader"):
        optimizer.track(loader=torch.utils.data.DataLoader([1]))
    with pytest.raises(TypeError, match="'best' is a float"):
        optimizer.track(best=0.5)
    optimizer.track(loader=loader)
    with pytest.raises(UsageError, match="another DataLoader is tracked"):
        optimizer.track(validation=DataLoader([1]))
    optimizer.param_groups[0]["hook"] = print
    with pytest.raises(UsageError, match=r"param_groups\.0\.hook' is a builtin_function"):
        next(loader.epochs(1))
    del optimizer.param_groups[0]["hook"]
    next(loader.epochs(1))
    with pytest.raises(UsageError, match="too late"):
        optimizer.track(average=nn.Linear(1, 1))


def test_two_models_are_restored_whichever_optimizer_tracks(disk: Disk) -> None:
    def script() -> list[float]:
        torch.manual_seed(0)
        with kvstore.create("local") as store:
            (first, _, loader, step), (second, optimizer, _, _) = small(store), small(store)
            optimizer.track(loader=loader)
            for _ in loader.epochs(2):
                for batch in loader:
                    step(batch)
                    second(batch).mean().backward()
                    if loader.index == 2:
                        optimizer.step()
                        optimizer.zero_grad()
            return [first.weight.item(), second.weight.item()]

    final = script()
    for checkpoint in list(disk.saved):
        disk.resumed = checkpoint
        assert script() == final
