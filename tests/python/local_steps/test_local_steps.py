"""Local steps for DistributedOptimizer, and for scripts that know nothing of them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from bench.harness.peers import peer_python
from paceline import UsageError, kvstore
from paceline.torch import DistributedOptimizer, LocalSteps
from paceline.torch._local.own_weights import OwnTensor

HERE = Path(__file__).parent
SCRIPTS = HERE.with_name("plain_scripts")


def results(output):
    """By name, a list of what each rank has told."""
    told = [
        json.loads(line.partition("RESULT ")[2])
        for line in output.splitlines()
        if "RESULT " in line
    ]
    return {
        name: [each for each in told if each["name"] == name] for name in {e["name"] for e in told}
    }


def are_equal(told):
    first, second = told
    return first["weights"] == second["weights"]


def make_optimizer(store, **options):
    model = nn.Linear(3, 1)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    return model, DistributedOptimizer(inner, model, store=store, **options)


@pytest.mark.slow
def test_without_streaming_or_coding_the_weights_are_those_of_diloco(launch):
    job = launch(HERE / "diloco_scenarios.py")
    saved = load_file(job.run / "model.safetensors")
    (name,) = (each for each in saved if each == f"model{len(saved) // 15 - 1}.last.bias")
    assert job.output.count(f"LAST BIAS {saved[name].tolist()}") == 2, job.output
    assert "warning" not in job.output


@pytest.mark.slow
def test_an_unchanged_script_trains_alone_and_uses_the_shared_weights(launch, tmp_path):
    flags = "--local-steps", 4, "--wire-dtype", "int4"
    job = launch(SCRIPTS / "local_ddp.py", tmp_path, flags=flags)
    told = results(job.output)
    assert [each["collectives"] for each in told["training"]] == [0, 0]
    for name in ("training", "one saves while the other trains", "a habit", "a frequent barrier"):
        assert not are_equal(told[name]), name
    assert are_equal(told["all evaluate"]) and are_equal(told["one saves at a barrier"])
    assert all(each["saved"] == each["own"] for each in told["one saves at a barrier"])
    assert [each["is_saved"] for each in told["one saves often"]] == [True] * 10
    assert told["one swaps and saves"][0]["is_kept"]
    assert are_equal(told["all load after one has saved"])
    texts = told["refusals"][0]["texts"]
    for text, cause in zip(texts, ("hook of its own", "Join", "ZeroRedundancy"), strict=True):
        assert text.startswith("--local-steps cannot be used") and cause in text
    assert told["end"][0]["loss"] < 0.3  # of 4 at first
    saved, last = load_file(job.run / "model.safetensors"), torch.load(tmp_path / "last.pt")
    torch.testing.assert_close(saved, dict(last), rtol=0, atol=0)
    assert (job.summary["steps"], job.summary["samples"]) == (60, 60 * 2 * 2 * 16)
    own, often = (line for line in job.output.splitlines() if "warning: " in line)
    assert "this rank's own model" in own and "Save less often" in often


@pytest.mark.slow
def test_trainer_and_lightning_do_not_meet_at_every_step_and_end_with_one_model(launch, tmp_path):
    python = peer_python("frameworks")
    if not python.exists():
        pytest.skip("it needs scripts/peers.sh frameworks")
    flags = "--local-steps", 8, "--wire-dtype", "int8"
    job = launch(SCRIPTS / "local_frameworks.py", tmp_path, flags=flags, python=[python])
    told = results(job.output)
    assert len(told) == 3
    for name, ranks in told.items():
        assert are_equal(ranks) and ranks[0]["has_moved"], name
        assert ranks[0]["collectives"] <= (0 if name == "Trainer" else 2), name
    assert job.summary["steps"] == 3 * 11


@pytest.mark.slow
def test_a_script_with_no_ddp_to_take_over_from_is_refused(launch):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), 0.1).step()
    """
    job = launch(script, flags=["--local-steps", 4], check=False)
    assert job.status != 0 and "--local-steps cannot be used, because" in job.output, job.output


def test_a_lone_worker_learns_with_each_wire_type():
    for wire_dtype in ("float32", "bfloat16", "int8", "int4"):
        torch.manual_seed(0)
        with kvstore.create("device", wire_dtype=wire_dtype) as store:
            model, optimizer = make_optimizer(store, local_steps=5)
            for _ in range(200):
                inputs = torch.randn(8, 3)
                optimizer.zero_grad()
                (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
                optimizer.step()
            optimizer.synchronize()
            torch.testing.assert_close(model.weight.data, torch.ones(1, 3), rtol=0, atol=0.05)


@pytest.mark.parametrize(("period", "momentum"), [(5, 0.9), (10, 0.9), (30, 0.98)])
def test_a_momentum_that_outlasts_the_period_does_not_diverge(period, momentum):
    model = nn.ParameterList([torch.ones(40)])
    curvatures = torch.logspace(-3, -1, 40)
    inner = torch.optim.SGD(model.parameters(), 1, momentum=momentum)
    with kvstore.create("device") as store:
        optimizer = DistributedOptimizer(inner, model, store=store, local_steps=period)
        for _ in range(40 * period):
            optimizer.zero_grad()
            (curvatures * model[0].square() / 2).sum().backward()
            optimizer.step()
        optimizer.synchronize()
    assert model[0].abs().max() < 0.5


@pytest.mark.parametrize(
    ("wire_dtype", "options", "text"),
    [
        (None, {"local_steps": 0}, "must be from 1 to"),
        (None, {"local_steps": 4, "update": "servers"}, 'cannot have update="servers"'),
        (None, {"local_steps": LocalSteps(4, outer_momentum=1.5)}, "momentum"),
        ("int4", {}, "int4 is for local steps"),
    ],
)
def test_settings_that_make_no_sense_are_refused(wire_dtype, options, text):
    with (
        kvstore.create("device", wire_dtype=wire_dtype) as store,
        pytest.raises(UsageError, match=text),
    ):
        make_optimizer(store, **options)


def test_the_launchers_option_is_honoured_or_refused(monkeypatch):
    monkeypatch.setenv("PACELINE_LOCAL_STEPS", "4")
    with kvstore.create("device") as store:
        store.init("key", values := torch.zeros(2))
        with pytest.raises(UsageError, match="--local-steps is for local steps"):
            store.pushpull("key", values)
        make_optimizer(store)
        with pytest.raises(UsageError, match="are every 4, and cannot become every 5"):
            make_optimizer(store, local_steps=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_merges_into_runs_of_any_layout_add_up_as_in_float32(dtype, device):
    generator = torch.Generator().manual_seed(1)
    whole = torch.randn(4, 6, 10, generator=generator).to(device, dtype)
    for tensor in (whole.clone(), whole.clone().permute(2, 0, 1), whole[:, ::2, 1:]):
        own = OwnTensor("w", lambda tensor=tensor: tensor, False)
        expected = own.layout.flat(tensor).cpu()
        for keep in (1, 0.5, 1, 0) * 10:
            start, stop = sorted(torch.randperm(len(expected), generator=generator)[:2].tolist())
            values = 1e-3 * torch.randn(stop - start, generator=generator)
            own.merge(start, values, keep)
            expected[start:stop] = keep * expected[start:stop] + values
        own.read(0, found := torch.empty_like(expected))
        assert torch.equal(found, expected)
        assert torch.equal(tensor.cpu(), own.layout.shaped(expected).to(dtype))
