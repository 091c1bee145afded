"""However a script ends, its job ends the same way."""

import re
import textwrap

import pytest

from conftest import Job, Launcher

# Worker 1 does the deed, while worker 0 waits for it or has left well.
PRELUDE = """
import atexit, os, signal, sys, threading, time
import numpy as np, paceline

def explode():
    raise ValueError("the fuse was short")

signal.signal(signal.SIGINT, signal.default_int_handler)
kv = paceline.kvstore.create("dist_sync")
ones = np.ones(4, np.float32)
kv.init("w", ones)
kv.barrier()
if kv.rank == 0:
    exec(sys.argv[1])
    sys.exit()
"""
WAITS, LEAVES, SLEEPS = "kv.pushpull('w', ones)", "kv.close()", "time.sleep(1000)"


def run(launch: Launcher, deed: str, other: str) -> Job:
    return launch(PRELUDE + textwrap.dedent(deed), other, flags=["-s", 1], check=False)


def error_of(job: Job) -> str:
    """What the launcher gives as the cause."""
    assert job.status != 0, job.output
    assert not (job.run / "model.safetensors").exists()
    assert "[worker 0] Traceback" not in job.output
    found = re.search(r"^error: worker 1 .*", job.output, re.MULTILINE | re.DOTALL)
    assert found, job.output
    return found[0]


EXPLOSIONS = {
    "plain": ("explode()", WAITS),
    "finally": ("try: explode()\nfinally: kv.close()", LEAVES),
    "with": ("with kv: explode()", LEAVES),
    "own hook": ("sys.excepthook = lambda *_: None\nexplode()", WAITS),
    "thread": ("threading.Thread(target=explode).start()\ntime.sleep(1000)", WAITS),
    "exit handler": ("atexit.register(explode)", LEAVES),
    "before close": ("kv.before_close(explode)", LEAVES),
}


@pytest.mark.parametrize("name", EXPLOSIONS)
def test_an_exception_ends_the_job_with_its_traceback(launch: Launcher, name: str) -> None:
    error = error_of(run(launch, *EXPLOSIONS[name]))
    assert "ValueError: the fuse was short" in error
    assert re.search(r'job0\.py", line 6, in explode', error)


def test_an_exit_status_fails_a_job_that_others_have_left_well(launch: Launcher) -> None:
    assert "status 7" in error_of(run(launch, "raise SystemExit(7)", LEAVES))


def test_a_long_message_that_is_no_utf8_arrives(launch: Launcher) -> None:
    deed = r"sys.stderr = None; raise OSError('\udcff first ' + 'x' * 10**7 + ' last')"
    error = error_of(run(launch, deed, WAITS))
    assert r"\udcff first" in error and "x last" in error and len(error) < 20_000


def test_handled_exceptions_and_busy_daemon_threads_leave_a_success(launch: Launcher) -> None:
    deed = """
        def spin():
            try:
                while True:
                    kv.wait_all()
            except paceline.Error:
                pass

        threading.Thread(target=spin, daemon=True).start()
        threading.Thread(target=sys.exit).start()
        kv.push("w", ones * 2)
        try:
            explode()
        except ValueError:
            kv.close()
    """
    job = run(launch, deed, "kv.push('w', ones)")
    assert job.status == 0, job.output
    assert (job.run / "model.safetensors").read_bytes().endswith(b"\x00\x00\x40\x40" * 4)


def test_waits_for_values_answer_ctrl_c_and_can_be_taken_up_again(launch: Launcher) -> None:
    deed = """
        import pytest, queue
        from paceline.kvstore import PushPull

        # Started ahead, since an early signal would break into the locks of Thread.start.
        def press_ctrl_c():
            while asked.get():
                time.sleep(0.1)
                os.kill(os.getpid(), signal.SIGINT)

        asked = queue.SimpleQueue()
        threading.Thread(target=press_ctrl_c, daemon=True).start()
        first = kv.exchange(PushPull("w", ones))
        for _ in range(15):
            kv.push("w", ones)
        for wait in (first.wait, kv.wait_all, lambda: first.done(1e9), lambda: kv.push("w", ones)):
            with pytest.raises(KeyboardInterrupt):
                asked.put(True)
                wait()
        kv.barrier()
        first.wait()
    """
    job = run(launch, deed, "kv.barrier(); [kv.push('w', ones) for _ in range(16)]")
    assert job.status == 0, job.output


@pytest.mark.parametrize("call", ["kv.barrier()", "kv.init('x', ones)", "kv.close()"])
def test_ctrl_c_in_a_collective_call_fails_the_job(launch: Launcher, call: str) -> None:
    deed = f"""
        kv.push("w", ones)
        # Until the call is under way, the signal is ignored.
        def interrupt(number, frame):
            if frame.f_code.co_name in ("barrier", "init_keys", "close"):
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        {call}
    """
    assert "KeyboardInterrupt" in error_of(run(launch, deed, SLEEPS))


def test_ctrl_c_ends_the_wait_for_the_job_to_start(launch: Launcher) -> None:
    script = """
        import os, signal, sys, time
        from paceline import kvstore

        if os.environ["PACELINE_RANK"] == "0":
            time.sleep(1000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            kvstore.create()
        except KeyboardInterrupt:
            sys.exit("gave up")
    """
    job = launch(script, flags=["-s", 1, "--start-timeout", 1000], check=False)
    assert job.status != 0 and "gave up" in job.output
