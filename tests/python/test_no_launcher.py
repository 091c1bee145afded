"""Under torchrun, mp.spawn or just their variables, the workers start a job of their own."""

# ruff: noqa: F811 (arguments name the fixtures that are imported)

import json
import signal
import sys
from pathlib import Path

import pytest

from nodes import hosts, nodes, on_host, said, wait_for, wait_until  # noqa: F401

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_HOST = {"PACELINE_SECRET": "", "GLOO_SOCKET_IFNAME": "lo"}

PRELUDE = """
    import json, os, signal, sys, time
    import numpy as np, torch, torch.distributed as dist, torch.multiprocessing as mp
    import paceline
    from paceline import kvstore

    def exchange(rank):
        store = kvstore.create()
        assert store.rank == rank
        assert os.system("printenv PACELINE_SECRET") != 0
        total = np.zeros(4, np.float32)
        store.init("sum", total)
        store.pushpull("sum", np.full(4, rank + 1, np.float32), total)
        store.wait_all()
        say(rank, float(total[0]), store.num_servers)
        return store

    def say(*values):
        os.write(1, f"RESULT {json.dumps(values)}\\n".encode())

    def use_group(*arguments, **options):
        dist.init_process_group("gloo", *arguments, **options)
        count = torch.ones(1)
        dist.all_reduce(count)
        assert count == dist.get_world_size()
"""


def summary_of(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())


def ranks_by_hand(nodes, script, *arguments):
    place = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": nodes.port, **ONE_HOST}
    return [
        nodes.start(sys.executable, script, *arguments, env={**place, "RANK": rank})
        for rank in range(2)
    ]


def test_under_torchrun_one_model_is_trained_and_a_restart_keeps_the_directory(nodes):
    script = nodes.script(
        PRELUDE
        + """
    rank = int(os.environ["RANK"])
    torch.manual_seed(rank)
    model = torch.nn.Linear(6, 3)
    optimizer = paceline.torch.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(5):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()
        if (rank, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 2, "0"):
            raise ValueError("the first attempt fails")
    use_group()
    say(model.bias.tolist())
    """
    )
    options = ["--nproc-per-node=2", "--max-restarts=1", "--master-port", nodes.port]
    job = nodes.start(*TORCHRUN, *options, script, env=ONE_HOST)
    assert job.status == 0, job.output
    assert not nodes.processes()
    first, second = said(job)
    assert first == second
    (run,) = nodes.folder.glob("runs/*")
    assert [summary_of(run)[name] for name in ("status", "steps", "restarts")] == ["ok", 5, 1]
    from safetensors.numpy import load_file

    assert load_file(run / "model.safetensors")["bias"].tolist() == first[0]


def test_children_of_mp_spawn_share_a_job_and_its_cause(nodes):
    script = nodes.script(
        PRELUDE
        + """
    def work(rank, name):
        use_group(f"file://{os.getcwd()}/{name}.group", rank=rank, world_size=2)
        os.environ["PACELINE_OUT"] = name.removesuffix("-again")
        store = exchange(rank)
        if rank == 0 and name.startswith("fails"):
            raise ValueError("no luck")
        store.barrier()

    if __name__ == "__main__":
        for method in ("fork", "spawn"):
            mp.start_processes(work, (method,), nprocs=2, start_method=method)
            assert json.load(open(f"{method}/summary.json"))["status"] == "ok"
            assert os.path.exists(f"{method}/model.safetensors")
        for name, cause in (("fails", "no luck"), ("fork-again", "holds an earlier run")):
            try:
                mp.start_processes(work, (name,), nprocs=2, start_method="fork")
                sys.exit("it should have failed")
            except mp.ProcessRaisedException as error:
                assert cause in str(error), error
    """
    )
    job = nodes.start(sys.executable, script, env=ONE_HOST)
    assert job.status == 0, job.output
    assert said(job) == [[0, 3, 1]] * 3 + [[1, 3, 1]] * 3
    wait_until(lambda: not nodes.processes(), job)
    assert "no luck" in summary_of(nodes.folder / "fails")["error"]


def test_a_notebook_can_train_alone_and_fail_and_then_fork_workers(nodes):
    script = nodes.script(
        PRELUDE
        + """
    import paceline.torch

    def train():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer = paceline.torch.DistributedOptimizer(optimizer, model)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4, 2)).sum().backward()
            optimizer.step()

    def work(rank):
        use_group(f"file://{os.getcwd()}/group", rank=rank, world_size=2)
        os.environ["PACELINE_OUT"] = "forked"
        train()

    train()
    sys.last_value = ValueError("an earlier cell")
    mp.start_processes(work, nprocs=2, start_method="fork")
    del sys.last_value
    """
    )
    job = nodes.start(sys.executable, script, env=ONE_HOST)
    assert job.status == 0, job.output
    assert summary_of(nodes.folder / "forked")["samples"] == 3 * 4 * 2
    assert (nodes.folder / "forked/model.safetensors").exists()


def test_a_script_that_spawns_under_one_launched_worker_is_refused(launch):
    job = launch(
        PRELUDE
        + """
    def work(rank):
        use_group("env://", rank=rank, world_size=2)
        exchange(rank)

    mp.start_processes(work, nprocs=2, start_method="fork")
    """,
        workers=1,
        check=False,
    )
    assert job.status != 0 and "paceline launch -n 2" in job.output, job.output
    assert not said(job)


def test_master_port_stays_the_scripts_and_sigkill_leaves_nothing(nodes):
    script = nodes.script(
        PRELUDE
        + """
    import socket

    rank = int(os.environ["RANK"])
    use_group()
    time.sleep(1 - rank)  # so that rank 1 finds the old group's store
    dist.destroy_process_group()
    store = exchange(rank)
    if rank == 0:
        socket.create_server(("", int(os.environ["MASTER_PORT"]))).close()
    store.barrier()
    use_group()
    print("training", flush=True)
    time.sleep(1000)
    """
    )
    jobs = ranks_by_hand(nodes, script)
    for rank, job in enumerate(jobs):
        wait_for(job, "training")
        assert said(job) == [[rank, 3, 1]]
    assert sum("paceline-s" in command for command in nodes.processes().values()) == 2
    for job in jobs:
        job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not nodes.processes(), *jobs)
    (run,) = nodes.folder.glob("runs/*")
    assert summary_of(run)["status"] == "failed"


def test_several_hosts_need_one_secret_and_have_a_server_each(nodes, hosts):
    script = nodes.script(
        PRELUDE
        + """
    rank = int(os.environ["RANK"])
    with open(os.environ.pop("PACELINE_SECRET_FILE")) as file:
        secret = file.read()
    for wrong in ("", secret + "!" * (rank == 2)):
        os.environ["PACELINE_SECRET"] = wrong
        try:
            kvstore.create()
        except paceline.UsageError as error:
            print(error)
    os.environ["PACELINE_SECRET"] = secret
    if rank == 1:
        with open("secret", "w", opener=lambda *how: os.open(*how, 0o600)) as file:
            print(os.environ.pop("PACELINE_SECRET"), file=file)
        os.environ["PACELINE_SECRET_FILE"] = "secret"
    exchange(rank)
    """
    )
    jobs = []
    for host, address in ((1, "127.0.1.1"), (2, "10.77.0.1")):
        names = nodes.script(f"{address} host1\n", f"host{host}/hosts")
        options = ["--nnodes=2", f"--node-rank={host - 1}", f"--nproc-per-node={host}"]
        command = [*TORCHRUN, *options, "--master-addr=host1", script]
        prefix = on_host(hosts, host, f"host{host}", names)
        jobs.append(nodes.start(*prefix, *command, env={"PACELINE_OUT": "run"}))
    for job in jobs:
        assert job.status == 0 and "head -c 32 /dev/urandom" in job.output, job.output
        assert "rank 0 (host1) has none" in job.output
        assert "rank 2 (host2) has another than rank 0" in job.output
    assert said(jobs[0]) + said(jobs[1]) == [[rank, 6, 2] for rank in range(3)]
    assert jobs[0].summary["status"] == "ok"
    assert not nodes.processes()


@pytest.mark.parametrize(
    ("call", "master", "error"),
    [("'local'", "127.0.0.1", "would train alone"), ("", "", "MASTER_ADDR is not set")],
)
def test_one_rank_of_several_never_gets_a_store_of_its_own(nodes, call, master, error):
    code = f"import paceline; paceline.kvstore.create({call})"
    env = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": master}
    job = nodes.start(sys.executable, "-c", code, env=env)
    assert job.status == 1 and error in job.output, job.output
