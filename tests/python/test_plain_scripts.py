"""Scripts that know nothing of Paceline, beside what they give under torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from torch.distributed import fsdp

from bench.harness.peers import peer_python, torchrun
from bench.harness.processes import free_port, run_together
from conftest import PROGRAMS, ROOT
from nodes import hosts, wait_for  # noqa: F401

SCRIPTS = Path(__file__).with_name("plain_scripts")
ATTACH = PROGRAMS.parent / "lib/paceline/attach"
SHARDED = ["sharded.py 1", "sharded.py 2"][: 1 + hasattr(fsdp, "fully_shard")]

LOOP = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(scale=1.0):
        optimizer.zero_grad()
        (scale * model(torch.randn(3, 4)).square().mean()).backward()
        optimizer.step()
"""


def results(output):
    lines = (line.partition("RESULT ")[2] for line in output.splitlines())
    return {(each["name"], each["rank"]): each for each in map(json.loads, filter(None, lines))}


def weights(told):
    return {name: each["weights"] for name, each in told.items()}


def under_torchrun(python, *script):
    return results(run_together(torchrun(python, None, script)).output)


@pytest.fixture(scope="module")
def reference():
    script = [SCRIPTS / "several.py", "", "ddp_features.py", *SHARDED]
    return weights(under_torchrun(sys.executable, *script))


def total(told, field):
    return sum(each[field] for (_, rank), each in told.items() if rank == 0)


@pytest.mark.slow
def test_each_feature_of_ddp_gives_torchruns_weights_to_the_bit(launch, tmp_path, reference):
    job = launch(SCRIPTS / "ddp_features.py", tmp_path)
    ours = results(job.output)
    assert len(ours) > 40 and weights(ours) == {name: reference[name] for name in ours}
    for (name, _), each in ours.items():
        assert (each["exchanges"] == 0) == name.startswith("own_"), name
    assert job.summary["steps"] == total(ours, "steps")
    assert job.summary["observed"] is None
    for reason in (
        "hook of its own",
        "group of its own",
        "has float64",
        "has bfloat16",
    ):
        assert job.output.count(reason) == 1, job.output
    assert "differ" not in job.output


@pytest.mark.slow
def test_trainer_accelerate_and_lightning_give_torchruns_weights_on_two_hosts(
    launch,
    hosts,  # noqa: F811
    tmp_path,
):
    python = peer_python("frameworks")
    if not python.exists():
        pytest.skip("it needs scripts/peers.sh frameworks")
    names = ("trainer.py", "accelerated.py", "lit.py")
    script = SCRIPTS / "several.py"
    options = {"flags": hosts.launch_flags(), "prefix": hosts.on(1), "python": [python]}
    # With the threads of torchrun's two workers on one host, since sums depend on them.
    job = launch(script, tmp_path / "ours", *names, env={"OMP_NUM_THREADS": "1"}, **options)
    ours = results(job.output)
    assert len(ours) == 6
    assert weights(ours) == weights(under_torchrun(python, script, tmp_path / "theirs", *names))
    assert job.summary["steps"] == total(ours, "steps")
    assert job.summary["samples"] == 2 * total(ours, "samples")
    assert job.summary["observed"] is None and job.summary["accounts"]["elements"] > 0
    assert "back end carries" not in job.output
    saved = load_file(job.run / "model.safetensors")
    assert any(name.endswith("layers.0.weight") for name in saved)


@pytest.mark.slow
def test_fsdp_is_observed_and_undisturbed(launch, tmp_path, reference):
    job = launch(SCRIPTS / "several.py", tmp_path, *SHARDED)
    ours = results(job.output)
    assert len(ours) == 2 * len(SHARDED) and weights(ours).items() <= reference.items()
    assert job.summary["steps"] == total(ours, "steps")
    assert job.summary["observed"] == "the script uses FSDP"
    assert job.summary["bottleneck"] in ("unknown", "decode"), job.output
    assert "compute-bound" not in (job.output + (job.run / "report.html").read_text()).lower()
    assert not (job.run / "model.safetensors").exists()


def test_a_script_gets_steps_a_model_file_and_word_of_replicas_that_drift(launch):
    """It drops its model and leaves through os._exit, and its shell then runs it again."""
    ending = """
    for number in range(12):
        step()
        if number == 5 and rank == 1:
            model.module.bias.data += 1
    if rank == 0:
        print("BIAS", model.module.bias.tolist())
    del model, optimizer
    dist.destroy_process_group()
    os._exit(0)
    """
    twice = ["sh", "-c", f'"$@" && MASTER_PORT={free_port()} "$@"', "sh", sys.executable]
    job = launch(LOOP + ending, python=twice)
    assert (job.summary["steps"], job.summary["samples"]) == (12, 12 * 2 * 3)
    assert job.summary["verdict"] and (job.run / "report.html").exists()
    assert job.summary["accounts"]["links"] == []  # headers beside shared memory are no traffic
    assert f"BIAS {load_file(job.run / 'model.safetensors')['bias'].tolist()}" in job.output
    assert job.output.count("differ by more than rounding in 'bias'") == 1, job.output
    assert job.output.count("BIAS") == 2
    assert job.output.count("has ended with an earlier script") == 1, job.output


@pytest.mark.slow
def test_float16_on_the_wire_may_overflow_only_under_a_scaler(launch):
    ending = """
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(3, 4)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    print("SCALE", scaler.get_scale() == 2.0**27, bool(model.module.weight.isfinite().all()))
    """
    flags = ["--wire-dtype", "float16"]
    assert launch(LOOP + ending, flags=flags).output.count("SCALE True True") == 2
    job = launch(LOOP + "    step(), step(1e9), step()", flags=flags, check=False)
    assert job.status != 0
    assert "float16 on the wire ends at 65504" in job.summary["error"], job.output


@pytest.mark.slow
def test_a_job_that_reduces_in_host_groups_ends_when_it_loses_a_worker(launch, hosts):  # noqa: F811
    """The script has no optimizer, and its gradients are bfloat16, as the wire is."""
    script = """
    import os, signal, torch, torch.distributed as dist
    from paceline.torch._host_group import FASTER_BACKENDS
    FASTER_BACKENDS.add("gloo")
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, 1).bfloat16())
    for number in range(8):
        model.zero_grad()
        if number == 6:
            dist.barrier()
        if (number, rank) == (6, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.full((1, 5), rank + number, dtype=torch.bfloat16)).sum().backward()
        print("MEAN", number, (model.module.weight.grad - (1 + number)).abs().max() < 0.05)
    """
    flags = [*hosts.launch_flags([1, 1, 2]), "--wire-dtype", "bfloat16"]
    job = launch(script, workers=3, flags=flags, prefix=hosts.on(1), check=False)
    assert job.output.count("] MEAN") == 3 * 6 and "False" not in job.output, job.output
    assert job.status != 0
    error = job.summary["error"]
    assert error.startswith("worker 2 ") and "SIGKILL" in error
    assert job.summary["steps"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--checkpoint-steps", "--min-workers"])
def test_options_that_ddp_could_not_honour_are_refused(launch, option):
    job = launch(LOOP + "\n    step()", workers=1, flags=[option, 1], check=False)
    assert job.status != 0 and f"{option} needs a script that can resume" in job.summary["error"]


@pytest.mark.slow
def test_an_observed_job_on_a_slow_link_waits_for_its_own_all_reduce(launch, hosts):  # noqa: F811
    ending = """
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(torch.nn.Sequential):
        def forward(self, inputs):
            return self[1](checkpoint(self[0], inputs.requires_grad_(), use_reentrant=True))

    model = Checkpointed(torch.nn.Linear(4, 50_000), torch.nn.Linear(50_000, 1))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for _ in range(10):
        step()
    """
    hosts.shape(2, 30)
    job = launch(LOOP + ending, flags=[*hosts.launch_flags(), "--observe"], prefix=hosts.on(1))
    assert (job.summary["steps"], job.summary["observed"]) == (10, "--observe was given")
    assert job.summary["accounts"]["elements"] == 0
    assert job.summary["bottleneck"] == "network", job.output
    assert "the script's own all-reduce" in job.summary["verdict"]["text"]


@pytest.mark.slow
@pytest.mark.parametrize("meeting", ["buffers", "all_reduce"])
def test_a_slow_worker_is_named_though_the_others_wait_in_a_collective(launch, meeting):
    ending = """
    if sys.argv[1] == "buffers":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(4))
    woke = time.monotonic()
    for _ in range(10):
        if rank == 1:  # for most of each step, however long a loaded machine makes the rest
            time.sleep(min(0.1 + 3 * (time.monotonic() - woke), 1))
            woke = time.monotonic()
        if sys.argv[1] == "all_reduce":
            dist.all_reduce(torch.ones(1))
        step()
    """
    job = launch(LOOP + ending, meeting)
    assert job.summary["bottleneck"] == "straggler", job.output
    assert job.summary["verdict"]["findings"][0]["workers"] == [1], job.output


@pytest.mark.slow
def test_a_signal_reaches_a_script_that_waits_in_backward(launch):
    ending = """
    import signal
    step(), step()
    print("PROCESS", rank, os.getpid(), ".")
    if rank == 1:
        while not os.path.exists("interrupted"):
            time.sleep(0.05)
        sys.exit(3)
    model.module.bias.register_hook(lambda _: print("IN BACKWARD"))
    try:
        step()
    except KeyboardInterrupt:
        open("interrupted", "w").close()
        time.sleep(1000)
    """
    job = launch.start(LOOP + ending)
    wait_for(job, "IN BACKWARD")
    os.kill(int(job.output.partition("PROCESS 0 ")[2].split()[0]), signal.SIGINT)
    assert job.status != 0
    assert "status 3" in job.summary["error"], job.output


@pytest.mark.slow
def test_a_script_may_turn_to_paceline_after_it_has_trained_with_ddp(launch):
    ending = """
    step(), step(), step()
    import paceline.torch
    store = paceline.kvstore.create()
    optimizer = paceline.torch.DistributedOptimizer(optimizer, model.module, store=store)
    step(), step()
    print("WEIGHTS", model.module.weight.tolist())
    """
    job = launch(LOOP + ending)
    assert job.summary["steps"] == 5
    assert len({line.partition("WEIGHTS")[2] for line in job.output.splitlines()} - {""}) == 1
    assert "warning" not in job.output


@pytest.mark.slow
def test_a_python_without_the_package_is_told_once_and_runs(launch):
    missing = "\n    import sys; sys.modules['paceline'] = None"
    # With nothing of Paceline's, a thread of Gloo may abort an interpreter that is finalising.
    job = launch(missing + LOOP + "    step(), step(), print('DONE', flush=True), os._exit(0)")
    assert job.output.count("cannot load Paceline's package") == 1, job.output
    assert job.output.count("DONE") == 2


@pytest.mark.slow
def test_ranks_that_do_not_all_train_stay_out_of_the_job(launch):
    ending = """
    sys.modules["paceline.torch._attach.attachment"]._SECONDS_OTHERWISE = 0.5
    alone = dist.new_group([0])
    if rank == 0:
        model = torch.nn.parallel.DistributedDataParallel(model.module, process_group=alone)
        step(), step()
    dist.barrier()
    """
    job = launch(LOOP + ending)
    assert job.output.count("not all workers took a step") == 1, job.output


def python_with(path, code):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)


@pytest.mark.parametrize("has_own", [False, True])
def test_attaching_imports_nothing_hides_nothing_and_spares_child_processes(tmp_path, has_own):
    if has_own:
        (tmp_path / "sitecustomize.py").write_text("own = True")
    code = """if True:
        import os, sys
        modules = sorted(sys.modules.keys() - {"__future__", "sitecustomize"})
        import json
        own = getattr(sys.modules.get("sitecustomize"), "own", False)
        print(json.dumps([modules, own, sys.path, os.environ.get("PYTHONPATH", "")]))
    """
    assert (ATTACH / "sitecustomize.py").samefile(ROOT / "python/attach/sitecustomize.py")
    for rest in ([tmp_path], []):
        attached = python_with([ATTACH, *rest], code)
        assert attached == python_with(rest, code)
        assert attached[1] == (has_own and bool(rest))
