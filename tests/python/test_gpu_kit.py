"""The GPU kit: its runner, and that each stage tells right from wrong."""

import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest
import torch

from conftest import PROGRAMS
from gpu_kit_rig import PASSING_SELFTEST, SOURCES, Kit, finish

sys.path.append(str(SOURCES))
from gpu_kit import gradients, torch_speed, training_speed
from gpu_kit.context import GPU, Context
from gpu_kit.jpeg_folders import find_jpegs
from gpu_kit.logs import LARGEST_BYTES, Logs
from gpu_kit.networks import build_network
from gpu_kit.parts import PARTS, choose_parts
from gpu_kit.rows import Row, parse_row
from gpu_kit.table import Result, render_short

pytestmark = pytest.mark.slow

MACHINE = platform.machine()
ON_CPU = Context(["resnet50"], None, None, 2, None, servers=1, repeats=1, rehearse=False)
ON_GPU = replace(ON_CPU, device=GPU)
EXCHANGE = """[[ $1 == bench ]] || exec "$real" "$@"
echo '{"bytes": 1000000, "step_ms": 2}'"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("the kit") / "gpu-kit.pyz"
    subprocess.run([SOURCES / "scripts/zip_gpu_kit.sh", "__main__", path], check=True)
    return path


@pytest.fixture
def kit(script, tmp_path):
    return Kit(script, tmp_path)


def wheel_name(minor=sys.version_info.minor, system=f"linux_{MACHINE}"):
    return f"paceline-0.1.0-cp3{minor}-cp3{minor}-{system}.whl"


def is_running(pid):
    return os.path.exists(f"/proc/{pid}")


def test_a_subset_runs_from_the_wheel_beside_the_script(kit):
    kit.script = shutil.copy(kit.script, kit.folder)
    with zipfile.ZipFile(kit.folder / wheel_name(), "w") as wheel:
        for program in PROGRAMS.iterdir():
            wheel.write(program, f"paceline/bin/{program.name}")
    report = kit.run("--only", "4,selftest.sanitizer,scenarios.ddp", "--rehearse", wheel=True)
    assert report.status == 0, report.output
    assert report.line("Stage 4").startswith("Stage 4, jpegs: ok")
    assert report.line("32 drawn JPEGs").startswith("ok CPU")
    assert "the weights equal the bytes" in report.line("stopped by SIGTERM")
    assert report.line("compute-sanitizer").startswith("not run")
    assert report.line("there is no NumPy").startswith("not run - scenarios")
    assert "Stage 2" not in report.output and "Stage 5" not in report.output
    logs = {path.name for path in kit.logs.iterdir()}
    assert logs == {"summary.txt", "setup.log", "selftest.log", "jpegs.log"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (wheel_name(minor=9), "is for Python 3.9, and /"),
        (wheel_name(system="linux_s390x"), "is not for this host's processor"),
        (wheel_name(system=f"manylinux_2_99_{MACHINE}"), "needs glibc 2.99"),
        (wheel_name(), "cannot unpack"),
    ],
)
def test_a_wheel_that_cannot_work_is_refused(kit, name, cause):
    (kit.folder / name).write_text("cut short")
    report = kit.run("--wheel", name, wheel=True)
    assert report.status == 2
    assert cause in report.line("error: ")


def test_parts_are_chosen_by_stage_number_or_name():
    chosen = [part.name for part in choose_parts(["speed.layers", "2", "selftest"])]
    assert chosen == [*(part.name for part in PARTS[:3]), "gradients", "speed.layers"]
    with pytest.raises(ValueError, match="'sped' is no stage or part"):
        choose_parts(["sped"])


def test_a_part_that_hangs_is_stopped_with_all_its_processes_and_the_next_runs(kit):
    kit.replace(
        "paceline-selftest",
        f"""[[ $* == *time:* ]] || exec "$real" "$@"
        (setsid sleep 999 & echo $! > '{kit.folder}/orphan')
        echo $$ > '{kit.folder}/child'; trap '' TERM; echo waiting; exec sleep 999""",
    )
    kit.replace("paceline", EXCHANGE)
    with subprocess.Popen(["sleep", "999"]) as bystander:
        report = kit.run("--only", "speed.layers,speed.exchange", "--part-limit", 5)
        survived = bystander.poll() is None
        bystander.kill()
    assert survived
    assert report.status == 1
    stopped = report.line("speed.layers: it was stopped at its limit of 5 s")
    assert stopped.startswith("FAILED") and stopped.endswith("waiting")
    assert report.line("2 workers and 2 servers").startswith("ok")
    assert not any(is_running(int((kit.folder / name).read_text())) for name in ("orphan", "child"))


def test_a_signal_still_gives_the_table_and_ends_the_part(kit):
    os.mkfifo(started := kit.folder / "started")
    kit.replace(
        "paceline", f"[[ $1 == pack ]] || exec echo 1\necho $$ >'{started}'; exec sleep 999"
    )
    process = kit.start("--only", "jpegs,speed.exchange")
    pid = int(started.read_text())
    process.send_signal(signal.SIGTERM)
    report = finish(process)
    assert report.status == 128 + signal.SIGTERM
    assert report.line("For the rest").endswith("--only jpegs,speed.exchange")
    assert not is_running(pid)


def test_parts_that_do_not_fit_the_time_are_named_for_another_run(kit):
    kit.pretend_gpu()
    kit.replace("paceline", EXCHANGE)
    report = kit.run("--only", "speed.training,speed.exchange", "--time-limit", 150)
    assert report.status == 3
    assert report.line("speed.training:").startswith("not run")
    assert report.line("For the rest").endswith("--only speed.training")
    assert report.line("2 workers and 2 servers").startswith("ok")


def test_only_a_run_on_a_gpu_is_green(kit):
    kit.replace("paceline", EXCHANGE)
    report = kit.run("--only", "speed.exchange")
    assert (report.status, "GREEN" in report.output) == (3, False)
    assert report.line("not run - GPU:")
    kit.pretend_gpu()
    report = kit.run("--only", "speed.exchange")
    assert (report.status, "GREEN" in report.output) == (0, True)


def test_a_gpu_that_paceline_cannot_open_is_red_and_no_reason_to_use_the_cpu(kit):
    kit.pretend_gpu()
    kit.replace("paceline-selftest", "echo 'error: cuDNN is missing' >&2; exit 1")
    report = kit.run("--only", "selftest.small")
    assert report.status == 1
    assert report.line("GPU: cuDNN is missing").startswith("FAILED")
    assert report.line("small arrays").startswith("FAILED GPU")


@pytest.mark.parametrize(
    ("says", "status", "detail"),
    [
        ("ERROR SUMMARY: 0 errors", "ok", "it found nothing"),
        ("RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)", "FAILED", "2 hazards"),
        ("Invalid __global__ write\n========= ERROR SUMMARY: 3 errors", "FAILED", "Invalid __glo"),
        ("Error: Target application terminated before first", "FAILED", "no summary"),
        ("Error: Device not supported. Please refer", "not run", "does not support"),
    ],
)
def test_the_sanitizer_must_say_that_it_found_nothing(kit, says, status, detail):
    kit.pretend_gpu()
    kit.replace("compute-sanitizer", f"{PASSING_SELFTEST}echo '========= {says}'")
    row = kit.run("--only", "selftest.sanitizer").line("memcheck, bfloat16")
    assert row.startswith(status) and detail in row


def test_a_selftest_that_ends_early_is_red(kit):
    kit.pretend_gpu()
    kit.replace("paceline-selftest", PASSING_SELFTEST.replace('"checks": 1', '"checks": 2'))
    assert kit.run("--only", "selftest.small").line("small arrays").startswith("FAILED")


@pytest.mark.skipif("SIMULATED_MODULE" not in os.environ, reason="this build has no CUDA module")
def test_a_wrong_kernel_on_the_simulation_turns_the_selftest_red(kit):
    kit.env["PACELINE_CUDA_MODULE"] = os.environ["SIMULATED_MODULE"]
    kit.replace(
        "paceline-selftest",
        """for group in real time; do
          [[ $* != *$group:* ]] || exec "$real" "$@" --only $group:normalize
        done
        exec "$real" "$@" """,
    )
    arguments = ("--only", "selftest.real,speed.layers", "--networks", "resnet50")
    report = kit.run(*arguments)
    assert report.status == 3
    assert report.line("1 passed, 0 failed").startswith("ok simulation")
    assert "ms a step: normalize" in report.line("ms a step")
    assert "normalize, on 3x224x224" in (kit.logs / "speed.log").read_text().partition("method")[2]

    kit.env["SIMULATED"] = "large-grids-fall-short"
    report = kit.run(*arguments)
    assert report.status == 1
    assert report.line("output is off").startswith("FAILED simulation real bfloat16 resnet50")
    assert report.line("RED: selftest.")


def test_a_wrong_gradient_turns_its_stage_red(kit):
    kit.use_real_torch()
    arguments = ("--only", "gradients", "--networks", "resnet50", "--batch-size", 2)
    assert kit.run(*arguments).line("resnet50, float32").startswith("ok CPU")
    # It changes the gradient by a tenth, and leaves the loss that is reported.
    kit.replace("paceline-worker", 'exec "$real" "$@" --label-smoothing 0.1')
    report = kit.run(*arguments)
    assert report.status == 1
    assert "tensors are wrong, the last fc.bias" in report.line("FAILED CPU resnet50, float32")
    assert report.line("16 bits").startswith("not run")


@pytest.mark.parametrize(
    ("peer_scale", "small", "loss", "status"),
    [
        (1.2, 1.3, 7, "ok"),
        (1.2, 1.5, 7, "failed"),
        (1.2, math.nan, 7, "failed"),
        (1.2, 1, 7.1, "failed"),
        (1.6, 1, 7, "failed"),  # the limit would pass zeros
    ],
)
def test_each_gradient_is_held_to_pytorchs_own_error(peer_scale, small, loss, status):
    def step(loss, large, small):
        values = {"large": torch.full([999], float(large)), "small": torch.full([2], float(small))}
        return gradients.Step(loss, values)

    ours, peer, truth = step(loss, 1, small), step(7, peer_scale, peer_scale), step(7, 1, 1)
    assert gradients.judge("", "bfloat16", ours, peer, truth).status == status


@pytest.mark.parametrize(("network", "count"), [("resnet50", 25557032), ("alexnet-tv", 61100840)])
def test_the_peers_networks_have_the_parameters_of_ours(network, count):
    with torch.device("meta"):
        assert sum(tensor.numel() for tensor in build_network(network).parameters()) == count


@pytest.mark.parametrize(
    ("change", "row"),
    [
        ('[[ ! -d stopped ]] || set -- "$@" --lr 0.09', "differ from those of the run"),
        ("rm -rf stopped", "went on from the start"),
        ('set -- "$@" --lr 0', "deterministic: loss"),
    ],
)
def test_a_wrong_job_on_jpegs_turns_its_stage_red(kit, change, row):
    kit.replace("paceline", f'if [[ $1 == launch ]]; then {change}; fi\nexec "$real" "$@"')
    report = kit.run("--only", "jpegs")
    assert report.status == 1
    assert report.line(row).startswith("FAILED")


def test_images_need_class_folders(kit):
    report = kit.run("--only", "jpegs", "--images", kit.programs)
    assert report.status == 2 and report.line("two or more class folders")
    assert not kit.logs.exists()


def test_images_may_have_their_classes_in_train(tmp_path):
    for name in ("train/cat/a.jpg", "train/dog/b.JPEG", "val/cat/c.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert find_jpegs(tmp_path, 20) == {
        "cat": [tmp_path / "train/cat/a.jpg"],
        "dog": [tmp_path / "train/dog/b.JPEG"],
    }


@pytest.mark.parametrize(
    ("context", "what", "ours", "status"),
    [
        (ON_GPU, training_speed.EAGER, [1, 130, 131], "ok"),
        (ON_GPU, training_speed.EAGER, [1, 129, 999], "missed"),
        (ON_GPU, training_speed.COMPILED, [99], "missed"),
        (ON_GPU, training_speed.SERVED, [95], "ok"),
        (ON_GPU, training_speed.SERVED, [94], "missed"),
        (ON_CPU, training_speed.EAGER, [999], "not run"),
    ],
)
def test_the_median_is_held_to_its_target_only_on_a_gpu(context, what, ours, status):
    rates = training_speed.Rates(ours), training_speed.Rates([100])
    assert training_speed.judge(context, "resnet50", what, *rates, note="").status == status


def test_both_sides_of_the_speed_train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(PROGRAMS), prepend=os.pathsep)
    measurements = training_speed.Measurements(ON_CPU, "resnet50")
    (row,) = measurements.through_server(training_speed.SERVED_16)
    assert "images/s for" in row.detail
    summary = training_speed.read_summary(tmp_path / "run")
    assert summary["servers"] == 1 and "bfloat16" in str(summary["settings"])
    (rate,) = torch_speed.train(ON_CPU, "resnet50", compiled=False, steps=4)
    assert rate > 0


def test_the_table_stays_short_and_keeps_every_failure_counted():
    rows = [Row(f"row {n}", "failed" if n >= 30 else "ok", "x" * 900) for n in range(60)]
    text = render_short([Result(part, GPU, rows) for part in PARTS])
    assert len(text) < 10_000
    assert text.count("row 30:") == text.count("FAILED    GPU         27 more") == len(PARTS)


def test_a_row_with_an_unknown_status_is_a_failure():
    assert parse_row('{"name": "a", "status": "fine"}').status == "failed"
    assert parse_row("[1]") is parse_row("warning: text") is None


def test_a_long_log_keeps_both_its_ends(tmp_path):
    logs = Logs(tmp_path)
    with logs.open("speed") as log:
        log.write(f"first{'.' * 2 * LARGEST_BYTES}last")
    logs.shorten("speed")
    text = logs.path("speed").read_text()
    assert text.startswith("first") and text.endswith("last") and len(text) < LARGEST_BYTES + 99


def test_a_later_run_keeps_the_table_and_the_logs_of_an_earlier_one(tmp_path):
    for run in ("first", "second"):
        logs = Logs(tmp_path)
        with logs.open("setup") as log:
            log.write(f"{run} ")
        logs.write_summary("half a table")
        logs.write_summary(f"{run} table")
    assert logs.path("setup").read_text() == "first second "
    summary = (tmp_path / "summary.txt").read_text()
    assert summary == "first table\n\n==== a later run\nsecond table\n"
