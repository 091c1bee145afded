"""A tracked script in real jobs, which are killed, stopped, resumed, and lose and gain workers."""

import json
import signal
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tracked_training import make_model

from conftest import Job, Launcher

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("tracked_training.py")
PYTHON = sys.executable, SCRIPT.with_name("quick_start.py")


class Run:
    def __init__(self, launch: Launcher, *flags: object, workers=2, check=True, **recipe) -> None:
        self.journal = launch.folder / f"journal{len(launch.jobs)}"
        recipe = json.dumps({**recipe, "journal": str(self.journal)})
        self.job: Job = launch(
            SCRIPT, recipe, workers=workers, flags=flags, check=check, python=PYTHON
        )

    @property
    def batches(self) -> list[dict]:
        files = self.journal.glob("*.jsonl")
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    @property
    def weights(self) -> bytes:
        return (self.job.run / "model.safetensors").read_bytes()

    @property
    def checkpoints(self) -> list[Path]:
        return sorted((self.job.run / "checkpoints").glob("step-*"))

    def final(self, place: int = 0) -> dict:
        return torch.load(self.journal / f"final-{place}.pt")


def uses(batches: list[dict], epoch: int) -> Counter:
    return Counter(index for each in batches if each["epoch"] == epoch for index in each["indices"])


def test_a_job_that_is_killed_or_stopped_in_mid_epoch_ends_with_the_same_bytes(launch) -> None:
    recipe = {"processes": 1, "scales_loss": True, "samples": 84}
    whole = Run(launch, "--checkpoint-steps", 4, "--keep-checkpoints", 99, **recipe)
    assert all(uses(whole.batches, epoch) == Counter(range(84)) for epoch in range(3))
    assert (whole.job.summary["samples"], whole.job.summary["val_samples"]) == (3 * 84, 21)
    assert [int(each.name[5:]) for each in whole.checkpoints] == sorted(
        {*range(4, 33, 4), 11, 22, 33}
    )
    assert "warning" not in whole.job.output
    make_model().load_state_dict(weights := load_file(whole.checkpoints[-1] / "model.safetensors"))
    torch.testing.assert_close(weights, dict(whole.final()["model"]), rtol=0, atol=0)

    events = [[1, 1, 7, "SIGKILL"], [0, 2, 2, "SIGUSR1"]]
    flags = "--checkpoint-steps", 4, "--max-restarts", 1
    stopped = Run(launch, *flags, check=False, events=events, **recipe)
    assert stopped.job.status == 128 + signal.SIGUSR1, stopped.job.output
    assert stopped.job.summary["restarts"] == 1 and "Traceback" not in stopped.job.output
    resumed = Run(launch, "--resume", stopped.job.run, **recipe)
    assert resumed.weights == whole.weights
    torch.testing.assert_close(resumed.final(1), whole.final(1), rtol=0, atol=0)
    assert uses(stopped.batches + resumed.batches, 2) == Counter(range(84))
    assert resumed.job.summary["steps"] == 33

    alone = Run(launch, "--resume", whole.checkpoints[4], workers=1, **recipe)
    before = [each for each in whole.batches if each["batches"] < 16]
    assert all(uses(before + alone.batches, epoch) == Counter(range(84)) for epoch in (1, 2))
    assert {len(each["indices"]) for each in alone.batches} == {8, 4}
    assert alone.final()["schedule"] == 33


def test_with_the_update_on_the_servers_a_failure_leaves_a_checkpoint(launch) -> None:
    recipe = {"update": "servers", "unfreezes_in_epoch": 0}
    whole = Run(launch, **recipe)
    failed = Run(launch, check=False, events=[[1, 0, 7, "SIGKILL"]], **recipe)
    assert failed.job.status != 0
    # The worker may have died before its latest mark had left.
    assert [int(each.name[5:]) for each in failed.checkpoints] in ([4], [7]), failed.job.output
    events = [[0, 1, 4, "SIGTERM"]]
    stopped = Run(launch, "--resume", failed.job.run, check=False, events=events, **recipe)
    assert stopped.job.status == 128 + signal.SIGTERM, stopped.job.output
    assert Run(launch, "--resume", stopped.job.run, **recipe).weights == whole.weights


@pytest.mark.parametrize("update", ["workers", "servers"])
def test_sparse_weights_resume_with_the_same_bytes_on_other_servers(launch, update) -> None:
    # An epoch has 11 batches, so its checkpoint has a gradient that awaits a step.
    recipe = {"sparse": True, "update": update, "accumulation": 2}
    whole = Run(launch, "-s", 1, "--keep-checkpoints", 99, **recipe)
    resumed = Run(launch, "-s", 3, "--resume", whole.checkpoints[0], **recipe)
    assert resumed.weights == whole.weights and min(x["epoch"] for x in resumed.batches) == 1


def test_an_async_job_uses_each_sample_once_across_a_stop(launch) -> None:
    recipe = {"update": "servers", "store": "dist_async", "samples": 84, "processes": 1}
    events = [[None, 1, 3, "SIGUSR1"]]
    stopped = Run(launch, "--checkpoint-steps", 10, check=False, events=events, **recipe)
    assert stopped.job.status == 128 + signal.SIGUSR1, stopped.job.output
    resumed = Run(launch, "--resume", stopped.job.run, workers=1, **recipe)
    batches = stopped.batches + resumed.batches
    assert all(uses(batches, epoch) == Counter(range(84)) for epoch in range(3))
    assert resumed.job.summary["steps"] == 63
    assert resumed.final()["schedule"] >= resumed.final()["planned steps"] - 2


@pytest.mark.parametrize(
    "recipe",
    [
        {
            "update": "workers",
            "processes": 1,
            "sparse": True,
            "unfreezes_in_epoch": 0,
            "breaks": True,
            "first_dies_at_end": True,
        },
        {
            "update": "servers",
            "scales_loss": True,
            "sparse": True,
            "unfreezes_in_epoch": 0,
            "first_dies_at_end": True,
        },
        {"update": "servers", "store": "dist_async", "sparse": True},
    ],
    ids=["workers", "servers", "async"],
)
def test_worker_0_is_lost_and_another_joins_in_mid_epoch(launch, recipe) -> None:
    events = [[0, 0, 3, "SIGKILL"], [None, 0, 8, "await joiner"]]
    flags = "-s", 1, "--min-workers", 2
    run = Run(launch, *flags, workers=3, samples=1200, epochs=2, events=events, **recipe)
    batches, output = run.batches, run.job.output
    assert "Going on with 2 workers" in output and run.job.summary["restarts"] == 0
    for epoch in range(2):
        counts = uses(batches, epoch)
        assert set(counts) == set(range(1200)) and counts.total() <= 1200 + 4
    joiners = [each for each in batches if each["joiner"]]
    assert joiners[0]["epoch"] == 0 and joiners[0]["index"] > 3, output
    finals = [run.final(place) for place in range(3)]
    torch.testing.assert_close(
        load_file(run.job.run / "model.safetensors"), dict(finals[0]["model"])
    )
    if "store" in recipe:
        assert all(each["planned steps"] - 9 <= each["schedule"] for each in finals)
        return
    steps = defaultdict(list)
    for each in batches:
        steps[each["epoch"], each["index"]].append(each)
    sizes = Counter(sum(len(each["indices"]) for each in step) for step in steps.values())
    assert sizes[12] >= len(steps) - 3
    assert all(len({(e["batches"], e["schedule"]) for e in step}) == 1 for step in steps.values())
    assert finals[0]["schedule"] == finals[0]["planned steps"]
    for other in finals[1:]:
        torch.testing.assert_close(other, finals[0], rtol=0, atol=0)


def test_a_signalled_worker_leaves_between_two_steps_of_several_batches(launch) -> None:
    recipe = {"samples": 96, "accumulation": 2, "processes": 1, "epochs": 2}
    events = [[1, 0, 2, "SIGTERM"], [0, 0, 2, "await departure"]]
    run = Run(launch, "-s", 1, "--min-workers", 1, events=events, **recipe)
    assert "has left between two steps" in run.job.output and "Traceback" not in run.job.output
    assert all(uses(run.batches, epoch) == Counter(range(96)) for epoch in range(2))
    assert run.job.summary["steps"] == run.final()["schedule"] == 12


def test_after_a_break_the_first_workers_model_overtakes_that_of_its_stand_in(launch) -> None:
    script = """
        import time
        from pathlib import Path

        import torch
        from paceline.torch import DataLoader, DistributedOptimizer, _model_file

        def wait_for(name):
            while not Path(name).exists():
                time.sleep(0.02)

        def slowly(tensor, bytes_of=_model_file.bytes_of):
            Path("begun").touch()
            wait_for("saved")
            return bytes_of(tensor)

        model = torch.nn.Linear(1, 1)
        optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model)
        optimizer.track(loader=(loader := DataLoader(torch.ones(4, 1))))
        for _ in loader.epochs(9):
            for batch in loader:
                model(batch).sum().backward()
                optimizer.step()
            break
        if optimizer.store.place == 0:
            model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})
            wait_for("begun")
            optimizer.store.before_close(Path("saved").touch)
        else:
            _model_file.bytes_of = slowly
    """
    job = launch(script, flags=["-s", 1, "--min-workers", 1], python=PYTHON)
    assert load_file(job.run / "model.safetensors")["bias"] == 1
    assert "was not saved" not in job.output and "without it" not in job.output, job.output


def test_uneven_shares_give_the_gradient_of_the_whole_batch(launch) -> None:
    script = """
        import torch
        from paceline.torch import DataLoader, DistributedOptimizer

        def train(samples, update, is_tracked):
            values = torch.arange(1.0, samples + 1).square()
            model = torch.nn.ParameterList([torch.zeros(1)])
            inner = torch.optim.SGD(model.parameters(), 1)
            optimizer = DistributedOptimizer(inner, model, update=update)
            loader = DataLoader(values, 3)
            if is_tracked:
                optimizer.track(loader=loader)
            for _ in loader.epochs(1) if is_tracked else range(1):
                for batch in loader:
                    optimizer.zero_grad()
                    (model[0] * batch).mean().backward()
                    optimizer.step()
            expected = -sum(batch.mean() for batch in values.split(6))
            torch.testing.assert_close(model[0][0].detach(), expected)
            optimizer.close()
            with torch.no_grad():
                seen = torch.tensor([float(sum(batch.sum() for batch in loader))]).double()
            optimizer.store.all_reduce("seen", seen).wait()
            assert seen == values.sum()

        for samples in (1, 7, 9):
            for update in ("workers", "servers"):
                train(samples, update, is_tracked=False)
        train(13, "workers", is_tracked=True)
    """
    launch(script, python=PYTHON)


def test_a_script_that_cannot_resume_refuses_the_option_at_its_first_step(launch) -> None:
    script = """
        import torch
        from paceline.torch import DistributedOptimizer

        model = torch.nn.Linear(1, 1)
        DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model).step()
    """
    job = launch(script, workers=1, flags=["--resume", "auto"], check=False, python=PYTHON)
    assert job.status != 0 and job.summary["steps"] == 0
    assert "--resume needs a script that can resume" in job.summary["error"], job.output
    assert "optimizer.track(loader=loader)" in job.summary["error"]


LOCAL_STEPS = "--local-steps", 4, "--wire-dtype", "int4"


def test_local_steps_resume_to_the_same_bytes_or_with_other_workers(launch) -> None:
    recipe = {"scales_loss": True, "samples": 84, "unfreezes_in_epoch": 1, "narrows": True}
    whole = Run(launch, *LOCAL_STEPS, **recipe)
    assert "warning" not in whole.job.output
    torch.testing.assert_close(whole.final(0)["model"], whole.final(1)["model"], rtol=0, atol=0)
    assert whole.job.summary["val_accuracy"] > 0.6

    flags = *LOCAL_STEPS, "--checkpoint-steps", 3, "--keep-checkpoints", 99
    recipe["first_loads"] = "tries"  # which changes no byte either
    stopped = Run(launch, *flags, check=False, events=[[0, 1, 5, "SIGUSR1"]], **recipe)
    assert stopped.job.status == 128 + signal.SIGUSR1, stopped.job.output
    (checkpoint,) = (each for each in stopped.checkpoints if int(each.name[5:]) == 15)
    resumed = Run(launch, *LOCAL_STEPS, "--resume", checkpoint, **recipe)
    assert resumed.weights == whole.weights
    torch.testing.assert_close(resumed.final(1), whole.final(1), rtol=0, atol=0)

    alone = Run(launch, *LOCAL_STEPS, "--resume", checkpoint, workers=1, **recipe)
    before = [each for each in whole.batches if each["batches"] < 15]
    assert all(uses(before + alone.batches, epoch) == Counter(range(84)) for epoch in (1, 2))
    assert alone.job.summary["val_accuracy"] > 0.6


def test_local_steps_refuse_a_step_from_weights_that_one_worker_has_loaded(launch) -> None:
    job = Run(launch, *LOCAL_STEPS, check=False, first_loads="keeps").job
    assert job.status != 0 and "load_state_dict() has changed this worker's" in job.output
    assert "deadlock" not in job.output


def test_local_steps_lose_and_gain_a_worker_and_are_then_resumed(launch) -> None:
    recipe = {"samples": 1200, "epochs": 2, "unfreezes_in_epoch": 0}
    events = [[0, 0, 3, "SIGKILL"], [None, 0, 8, "await joiner"]]
    flags = *LOCAL_STEPS, "-s", 1, "--min-workers", 2
    run = Run(launch, *flags, "--checkpoint-steps", 500, workers=3, events=events, **recipe)
    assert "Going on with 2 workers" in run.job.output and run.job.summary["restarts"] == 0
    for epoch in range(2):
        counts = uses(run.batches, epoch)
        assert set(counts) == set(range(1200)) and counts.total() <= 1200 + 4
    assert any(each["joiner"] and each["epoch"] == 0 for each in run.batches), run.job.output
    saved = load_file(run.job.run / "model.safetensors")
    for place in range(3):
        torch.testing.assert_close(dict(run.final(place)["model"]), saved, rtol=0, atol=0)
    assert run.job.summary["val_accuracy"] > 0.8

    resumed = Run(launch, *flags, "--resume", run.checkpoints[-2], **recipe)
    assert set(uses(resumed.batches, 1).values()) == {1} and len(resumed.batches) == 100
    assert resumed.job.summary["val_accuracy"] > 0.8
