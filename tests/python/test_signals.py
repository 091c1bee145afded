"""A signal to a job reaches its script first, and the script keeps its store while it saves."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from conftest import PROGRAMS, TIMEOUT, Job, Launcher

# Far longer than a test may take, so a job that waits for this never passes.
PATIENT = ["-s", 1, "--stop-timeout", 10_000]

# Worker 1 ends as sys.argv[1] says. Worker 0 saves after that, with values from the server.
SAVES = """
    import os, pathlib, signal, sys, time
    import numpy as np, paceline

    got = []
    kv = paceline.kvstore.create("dist_sync")
    if kv.rank == 0 or sys.argv[1] != "has no handler":
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: got.append(number))
    pathlib.Path(f"pid{kv.rank}").write_text(str(os.getpid()))
    kv.init("w", np.full(4, 7, np.float32))
    kv.barrier()
    print("ready")
    while not got:
        time.sleep(0.01)
    if kv.rank == 1:
        sys.exit(143 if sys.argv[1] == "fails" else 0)
    while os.path.exists("/proc/" + pathlib.Path("pid1").read_text()):
        time.sleep(0.01)
    weights = np.zeros(4, np.float32)
    for _ in range(20):
        time.sleep(0.01)
        kv.pull("w", weights)
    print("saved", weights.sum(), "after", signal.Signals(got[0]).name)
"""


def await_output(job: Job, text: str, count: int = 1) -> None:
    deadline = time.monotonic() + TIMEOUT
    while job.output.count(text) < count:
        assert job.process.poll() is None and time.monotonic() < deadline, job.output
        time.sleep(0.02)


def family_of(pid: int) -> list[int]:
    """That process, its children, theirs and so on."""
    lists = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    return [pid, *(kin for child in " ".join(lists).split() for kin in family_of(int(child)))]


def check_interrupted(job: Job, number: signal.Signals) -> None:
    assert job.status == 128 + number, job.output
    assert job.output.count("error: ") == 1, job.output
    assert job.output.endswith(f"interrupted by {number.name}\n"), job.output
    assert job.summary["error"].endswith(f"interrupted by {number.name}")
    assert not (job.run / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("number", "peer"),
    [
        (signal.SIGTERM, "leaves"),
        (signal.SIGTERM, "has no handler"),
        (signal.SIGUSR1, "fails"),
        (signal.SIGINT, "has no handler"),
    ],
)
def test_a_script_saves_from_its_store_however_its_peer_ends(
    launch: Launcher, number: signal.Signals, peer: str
) -> None:
    job = launch.start(SAVES, peer, flags=[*PATIENT, "--max-restarts", 1])
    await_output(job, "ready", 2)
    job.process.send_signal(number)
    check_interrupted(job, number)
    # A script that is ready for SIGTERM gets that on Ctrl-C too.
    assert f"saved 28.0 after {number.name.replace('INT', 'TERM')}" in job.output
    assert "Restart" not in job.output and "Traceback" not in job.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("order", [1, -1])
def test_a_script_saves_when_every_process_gets_the_signal(
    launch: Launcher, number: signal.Signals, order: int
) -> None:
    job = launch.start(SAVES, "leaves", flags=[*PATIENT, "--keep-checkpoints", 0])
    await_output(job, "ready", 2)
    for pid in family_of(job.process.pid)[::order]:
        os.kill(pid, number)
    check_interrupted(job, number)
    assert "saved 28.0" in job.output


def test_a_signal_to_a_server_alone_lets_the_script_save_before_a_restart(launch: Launcher) -> None:
    script = f"""
    import os, sys
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        sys.exit()
    {SAVES}"""
    job = launch.start(script, "leaves", flags=[*PATIENT, "--max-restarts", 1])
    await_output(job, "ready", 2)
    for pid in family_of(job.process.pid):
        if Path(f"/proc/{pid}/exe").resolve() == PROGRAMS / "paceline-server":
            os.kill(pid, signal.SIGTERM)
    assert job.status == 0, job.output
    assert job.output.index("saved 28.0") < job.output.index("Restart 1")


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_script_with_no_handler_ends_without_delay(
    launch: Launcher, number: signal.Signals, joins: bool
) -> None:
    script = "import paceline; kv = paceline.kvstore.create()\n" * joins
    job = launch.start(script + "import time; print('ready'); time.sleep(1000)", flags=PATIENT)
    await_output(job, "ready", 2)
    job.process.send_signal(number)
    check_interrupted(job, number)
    # A worker may still have been greeting a server when the signal ended it.
    warnings = [line for line in job.output.splitlines() if "warning" in line]
    assert all("was cut short" in line for line in warnings) and "Traceback" not in job.output


@pytest.mark.parametrize(
    ("wrapper", "number"),
    [
        ("{}; echo next stage", signal.SIGTERM),
        ("trap 'echo tidied' EXIT; {}; echo next stage", signal.SIGTERM),
        ("{} & wait; echo next stage", signal.SIGINT),
    ],
)
def test_a_script_under_a_shell_saves_with_the_help_of_its_own_children(
    launch: Launcher, wrapper: str, number: signal.Signals
) -> None:
    (launch.folder / "train.py").write_text("""if True:
        import multiprocessing, signal, time

        def echo(pipe):
            pipe.send("ready")
            pipe.send(pipe.recv())

        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=echo, args=[theirs]).start()
        theirs.close()
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        print(ours.recv())
        while not got:
            time.sleep(0.01)
        time.sleep(0.5)
        ours.send("saved")
        print(ours.recv())
    """)
    shell = ["bash", "-c", wrapper.format(f"'{sys.executable}' train.py")]
    job = launch.start(f"import os; os.execvp('bash', {shell})", workers=1, flags=PATIENT)
    await_output(job, "ready")
    job.process.send_signal(number)
    check_interrupted(job, number)
    assert "saved" in job.output and "next stage" not in job.output


def test_ctrl_c_raises_in_a_script_that_does_not_handle_sigterm(launch: Launcher) -> None:
    script = """
        import time
        try:
            print("ready")
            time.sleep(1000)
        except KeyboardInterrupt:
            print("saved")
    """
    job = launch.start(script, workers=1, flags=PATIENT)
    await_output(job, "ready")
    job.process.send_signal(signal.SIGINT)
    check_interrupted(job, signal.SIGINT)
    assert "saved" in job.output


def test_an_error_in_saving_is_shown(launch: Launcher) -> None:
    script = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: open("no/such/folder", "w"))
        print("ready")
        time.sleep(1000)
    """
    job = launch.start(script, flags=PATIENT)
    await_output(job, "ready", 2)
    job.process.terminate()
    check_interrupted(job, signal.SIGTERM)
    assert job.output.count("FileNotFoundError") == 1


@pytest.mark.parametrize("insists", [False, True])
def test_a_script_that_trains_on_is_ended_by_the_timeout_or_a_second_signal(
    launch: Launcher, insists: bool
) -> None:
    script = """
        import signal, time, paceline
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        kv = paceline.kvstore.create()
        print("ready")
        time.sleep(1000)
    """
    job = launch.start(script, workers=1, flags=PATIENT if insists else ["--stop-timeout", 0.5])
    await_output(job, "ready")
    job.process.send_signal(signal.SIGUSR1)
    if insists:
        await_output(job, "Waiting for the job to stop")
        job.process.terminate()
    check_interrupted(job, signal.SIGUSR1)
    assert insists or "worker 0 did not end within 0.5 s of SIGUSR1" in job.output


@pytest.mark.parametrize("saves", [True, False])
def test_the_sigterm_after_a_peers_failure_leaves_time_to_save(
    launch: Launcher, saves: bool
) -> None:
    script = f"""
        import os, pathlib, signal, sys, time

        def save(*_):
            time.sleep({6 if saves else 1000})  # longer than other programs get
            print("saved")
            sys.exit()

        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, save)
            pathlib.Path("ready").touch()
            time.sleep(1000)
        while not os.path.exists("ready"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = launch(script, flags=PATIENT if saves else ["--stop-timeout", 0.5], check=False)
    assert job.status == 128 + signal.SIGKILL and "worker 1" in job.summary["error"], job.output
    assert ("saved" if saves else "worker 0 did not end within") in job.output
    assert "does not answer" not in job.output


def test_a_loop_that_regroups_is_spared_the_signal_and_takes_a_checkpoint(launch: Launcher) -> None:
    script = """
        import time, numpy as np, paceline
        kv = paceline.kvstore.create("dist_sync")
        kv.init("w", np.zeros(4, np.float32))
        step = kv.regroup(0).step
        print("ready")
        while kv.begin_step(step):
            time.sleep(0.01)
            step += 1
        assert kv.regroup(step).stop
        kv.checkpoint(step, "")
    """
    job = launch.start(script, flags=PATIENT)
    await_output(job, "ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    check_interrupted(job, signal.SIGUSR1)
    assert "Saved checkpoint" in job.output
