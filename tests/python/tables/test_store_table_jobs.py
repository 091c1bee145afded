"""Tables in jobs of several workers, beside the rest of a store."""

import re
import textwrap

import pytest

from bench.harness.hosts import make_hosts
from bench.harness.processes import MeasurementError
from conftest import Job, Launcher

START = """\
import hashlib, os, signal, numpy as np, paceline, pytest
from paceline.kvstore import FirstRows, RowOptimizer, RowPush, TableInit
kv = paceline.kvstore.create(os.environ.get("STORE"))
SGD = RowOptimizer(learning_rate=1)
one = np.ones((1, 2), "f")
"""
TWO_TABLES = 'a, b = kv.init_tables([TableInit(key, 9, 2, optimizer=SGD) for key in "ab"])\n'


def script(text: str, start: str = START + TWO_TABLES) -> str:
    return start + textwrap.dedent(text).lstrip()


def test_workers_share_tables_and_what_one_of_them_writes(launch: Launcher) -> None:
    text = """
        first = FirstRows("normal", seed=kv.rank)
        values = np.full((5000, 2), np.nan if kv.rank else 3, "f")
        fixed = TableInit("a", 5000, 2, optimizer=SGD, values=values)
        a, b = kv.init_tables([fixed, TableInit("b", None, 2, first, SGD)])
        (found,) = kv.look_up([(b, [-4])], training=True)
        assert np.array_equal(found.wait(), FirstRows("normal", seed=0).of([-4], 2))
        assert sorted(np.concatenate([ids for ids, _ in a.scan()])) == list(range(a.count()))

        for reduction, expected in ("sum", 3 - 4), ("mean", -1 - 1), ("per_worker", -2 - 2):
            kv.push_rows([RowPush(a, [7], one, weight=1 + 2 * kv.rank, reduction=reduction)])
            assert a.read([7, 8]).tolist() == [[expected] * 2, [3, 3]]

        (ahead,) = kv.look_up([(a, [8, 9])], training=True, ahead=True)
        kv.push_rows([RowPush(a, [9], one)]).wait()
        kv.barrier()
        if kv.rank:
            a.write([8], 5 * one)
        kv.barrier()
        assert ahead.wait()[ahead.positions].tolist() == [[5, 5], [1, 1]]

        if os.fork() == 0:
            for call in a.count, ahead.wait, lambda: a.read([0]), lambda: a.write([0], one):
                with pytest.raises(paceline.Error, match="forked child"):
                    call()
            os._exit(42)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 42

        # A worker that runs ahead is held back, and a signal ends each of its waits.
        def interrupted(call):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                call()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        push = lambda: kv.push_rows([RowPush(a, [0], one)])
        if kv.rank:
            kv.barrier()
        tickets = [push() for _ in range(15)]
        (behind,) = kv.look_up([(a, [0])])
        if kv.rank == 0:
            interrupted(push), interrupted(behind.wait), interrupted(a.count)
            assert not tickets[0].done()
            kv.barrier()
        kv.wait_all()
        assert tickets[-1].done() and behind.wait().tolist() == [[3 - 30] * 2]
        push()  # the close waits for it
    """
    launch(script(text, START), flags=["-s", 3])


# Each row moves towards its id, by the mean of the workers' equal gradients.
LOOP = """
    first = FirstRows("uniform", seed=kv.resumed.step if kv.resumed else 1)
    adam = RowOptimizer("sparse_adam", 0.1)
    values = np.full((20, 2), kv.resumed is None, "f")
    tables = kv.init_tables(
        [TableInit("a", 20, 2, first, adam, values=values), TableInit("b", None, 2, first, adam)]
    )
    step = kv.resumed.step if kv.resumed else 0

    def look_up(step):
        ids = np.random.default_rng(step).integers(20, size=6)
        return kv.look_up([(table, ids) for table in tables], training=True, ahead=AHEAD)

    while (step := kv.regroup(step).step) < 30:
        coming = look_up(step)
        while step < 30 and kv.begin_step(step):
            if not AHEAD:
                coming = look_up(step)
            now, coming = coming, look_up(step + 1)
            gradients = [each.wait() - each.ids[:, None].astype("f") for each in now]
            kv.report_step(step - 1, samples=1, seconds=0.001) if step else None
            if (kv.rank, step) == (1, int(os.environ.get("LOST_AT", -1))):
                os.kill(os.getpid(), signal.SIGKILL)
            pushes = zip(now, gradients)
            kv.push_rows([RowPush(each.table, each.ids, g, reduction="mean") for each, g in pushes])
            step += 1
            kv.mark_step(step)
            if kv.checkpoint_steps and step % kv.checkpoint_steps == 0:
                kv.checkpoint(step)
    rows = np.concatenate([table.read(range(20)) for table in tables])
    print("rows", hashlib.sha1(rows).hexdigest())
"""


def train(launch: Launcher, *flags: object, ahead: bool = True, **options: object) -> Job:
    return launch(script(LOOP, f"{START}AHEAD = {ahead}\n"), flags=flags, **options)


def rows_of(job: Job) -> str:
    (rows,) = set(re.findall(r"rows ([0-9a-f]{40})", job.output))
    return rows


@pytest.mark.slow
def test_a_loop_that_looks_ahead_ends_alike_whatever_befalls_the_job(launch: Launcher) -> None:
    plain = train(launch, "-s", 1, ahead=False, workers=1)
    saved = train(launch, "-s", 2, "--checkpoint-steps", 20)
    assert rows_of(saved) == rows_of(plain)
    resumed = train(launch, "-s", 3, "--resume", saved.run / "checkpoints/step-00000020")
    assert rows_of(resumed) == rows_of(plain)
    shrunk = train(launch, "-s", 2, "--min-workers", 1, env={"LOST_AT": "12"})
    assert "worker 1" in shrunk.output and rows_of(shrunk) == rows_of(plain)

    failed = train(launch, "-s", 2, env={"LOST_AT": "12"}, check=False)
    assert failed.status != 0 and "Saved checkpoint" in failed.output, failed.output
    assert rows_of(train(launch, "-s", 1, "--resume", failed.run)) == rows_of(plain)


@pytest.mark.slow
def test_workers_that_differ_about_a_table_fail_the_job_in_its_name(launch: Launcher) -> None:
    cases = {
        "kv.init_tables([TableInit('c', None, 2 + kv.rank)])": (
            "'c', a growing table of width 2",
            "'c', a growing table of width 3",
        ),
        """
        for step in range(2):
            tables = [a] if (kv.rank, step) == (1, 0) else [a, b]
            kv.push_rows([RowPush(table, [0], one) for table in tables[: 2 - step]]).wait()
        """: ("deadlock", "in a push of key 'b'", "in a push of key 'a'"),
        """
        if kv.rank:
            kv.push_rows([RowPush(b, None, None)])
            b.read([0])
        kv.barrier()
        """: ("deadlock", "at a barrier", "in a push of key 'b'"),
        "kv.push_rows([RowPush(a, [0], one)] * kv.rank)": ("'a'",),
    }
    jobs = [launch.start(script(text), flags=["-s", 2]) for text in cases]
    for job, phrases in zip(jobs, cases.values(), strict=True):
        assert job.status == 1, job.output
        assert all(phrase in job.summary["error"] for phrase in phrases), job.output


@pytest.mark.slow
def test_the_jobs_failure_ends_every_wait_for_a_table(launch: Launcher) -> None:
    text = """
        if kv.rank == 0:
            pushed = kv.push_rows([RowPush(a, [0], one)])
            (behind,) = kv.look_up([(a, [0])], training=True, ahead=True)
        kv.barrier()
        if kv.rank:
            kv.abort("my own bug")
        else:
            for call in behind.wait, pushed.wait, kv.wait_all, b.count, lambda: b.read([0]):
                with pytest.raises(paceline.JobStopped, match="my own bug"):
                    call()
            open("ended", "w").close()
    """
    job = launch(script(text), check=False)
    assert job.status != 0 and (launch.folder / "ended").exists(), job.output


@pytest.mark.slow
def test_a_loop_that_does_not_regroup_never_goes_on_without_a_worker(launch: Launcher) -> None:
    text = """
        for step in range(4):
            if (kv.rank, step) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            kv.push_rows([RowPush(a, [0], one)]).wait()
    """
    job = launch(script(text), flags=["-s", 1, "--min-workers", 1], check=False)
    assert job.status != 0 and job.summary["error"].startswith("worker 1 "), job.output


def test_async_pushes_all_land_and_a_wait_sees_those_before_it(launch: Launcher) -> None:
    text = """
        (ahead,) = kv.look_up([(a, [0])], training=True, ahead=True)
        for step in range(40):
            (coming,) = kv.look_up([(a, [1 + kv.rank])], training=True, ahead=True)
            kv.push_rows([RowPush(a, [0, 1 + kv.rank], np.ones((2, 2), "f"))])
            assert coming.wait()[0, 0] == -1 - step
        kv.barrier()
        assert ahead.wait()[0, 0] == -80
    """
    launch(script(text), flags=["-s", 2], env={"STORE": "dist_async"})


@pytest.mark.slow
def test_a_joiner_writes_nothing_at_init_and_may_read_before_it_pushes(launch: Launcher) -> None:
    text = """
        import time
        values = np.full((3, 2), 100 * kv.joined_late, "f")
        (a,) = kv.init_tables([TableInit("a", 3, 2, optimizer=SGD, values=values)])
        push = lambda: kv.push_rows([RowPush(a, [0], one)]).wait()
        if kv.joined_late:
            assert a.read([0, 1])[:, 0].tolist() == [-2, 0]
            for call in push, lambda: a.write([1], one):
                with pytest.raises(paceline.Error, match="must call regroup"):
                    call()
            kv.regroup(0)
        else:
            kv.regroup(0)
            push()
            kv.regroup(0)
            if kv.rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            while not kv.regroup(0).lost:
                time.sleep(0.01)
            while kv.members == 1 and kv.regroup(0).members == 1:
                time.sleep(0.01)
        push()
        print("rows", a.read([0, 1])[:, 0].tolist())
        kv.regroup(0)
    """
    job = launch(script(text, START), flags=["-s", 2, "--min-workers", 1])
    assert job.output.count("rows [-4.0, 0.0]") == 2, job.output


@pytest.mark.slow
def test_rows_go_beside_keys_that_the_workers_of_a_host_sum(launch: Launcher) -> None:
    text = """
        kv.init("w", w := np.zeros(100_000, "f"))
        for step in range(1, 6):
            (coming,) = kv.look_up([(a, [0])], training=True, ahead=True)
            kv.push_rows([RowPush(a, [0, 1 + kv.rank], np.ones((2, 2), "f"))])
            kv.pushpull("w", np.ones_like(w), w)
            assert (w == 4).all() and coming.wait()[0, 0] == -4 * step
            kv.mark_step(step)
        kv.checkpoint(5)
    """
    try:
        with make_hosts(2) as hosts:
            flags = hosts.launch_flags([1, 1, 2, 2])
            job = launch(script(text), workers=4, flags=flags, prefix=hosts.on(1))
    except MeasurementError as error:
        pytest.skip(str(error))
    assert "Saved checkpoint" in job.output and "sum their gradients" in job.output, job.output
