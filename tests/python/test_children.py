"""Children of a worker, forked or spawned, leave its job alone."""

import re

import pytest

from conftest import Launcher

pytestmark = pytest.mark.slow


def test_loaders_and_other_children_neither_hang_nor_disturb_the_job(launch: Launcher) -> None:
    job = launch(
        """
        import os, socket, subprocess, sys, threading
        import numpy as np, paceline, pytest, torch
        from paceline.kvstore import Optimizer, PushPull

        # GNU OpenMP hangs in the child of a process that has used its threads.
        torch.set_num_threads(1)
        kv = paceline.kvstore.create("dist_sync")
        kv.before_close(lambda: print("closing", kv.rank))
        alone = torch.from_numpy(kv.allocate(4)).fill_(5)
        weights = torch.nn.Parameter(torch.from_numpy(kv.allocate(100_000)))
        kv.broadcast("w", weights, weights)
        kv.init("busy", weights)
        kv.set_optimizer(Optimizer(learning_rate=1))
        listener = socket.create_server(("127.0.0.1", 0))
        own = socket.create_connection(listener.getsockname())

        def behave_badly():
            assert (alone == 5).all() and kv.num_workers == 2
            assert own.getpeername() == listener.getsockname()
            weights.detach().fill_(float("nan"))
            for call in (kv.barrier, kv.wait_all, lambda: kv.pull("w", weights)):
                with pytest.raises(paceline.Error, match="forked child"):
                    call()
            with pytest.raises(paceline.UsageError, match="started by a worker"):
                paceline.kvstore.create()
            kv.abort("the child's opinion")
            kv.close()

        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                behave_badly()
                return float(index)

        # The forks come while another thread is inside the store.
        busy = np.zeros(100_000, np.float32)
        thread = threading.Thread(target=lambda: [kv.pushpull("busy", busy) for _ in range(100)])
        thread.start()
        loader = torch.utils.data.DataLoader(
            Numbers(), 2, num_workers=2, multiprocessing_context="fork"
        )
        for epoch in range(2):
            for batch in loader:
                kv.pushpull("w", torch.full((100_000,), -batch.sum().item()), weights)
        thread.join()

        # These run the parent's exit handlers and hooks.
        for status, end in enumerate(("sys.exit()", "raise ValueError", "sys.exit(2)")):
            if (child := os.fork()) == 0:
                sys.stderr = None
                behave_badly()
                exec(end)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status

        code = "import paceline; paceline.kvstore.create()"
        spawned = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert "__main__" in spawned.stderr
        assert (weights == 112).all()

        # PyTorch's own tensors, while it is loaded.
        kv.init("t", alone)
        kv.set_optimizer(Optimizer("assign"))
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            tensor = torch.arange(6, dtype=dtype)[2:].view(2, 1, 2)
            kv.pushpull("t", tensor)
            assert tensor.flatten().tolist() == [4, 6, 8, 10]
        for wrong, text in (
            (torch.ones(4).double(), "torch.float64"),
            (torch.ones(2, 2).t(), "not contiguous"),
            (torch.ones(1).expand(4), "not contiguous"),
            (torch.ones(4).to_sparse(), "key 't' is dense"),
            (torch.ones(4, device="meta"), "key 't' cannot be shared"),
        ):
            with pytest.raises((TypeError, ValueError), match=text):
                kv.push("t", wrong)
        """,
        flags=["-s", 1],
    )
    assert sorted(re.findall(r"closing (\d)", job.output)) == ["0", "1"]


def test_a_child_does_not_hide_its_parents_death(launch: Launcher) -> None:
    # The worker dies below a process that lives on, so only its connections can tell.
    script = """
        import os, signal, time
        import numpy as np, paceline

        if os.environ["PACELINE_RANK"] == "1" and os.fork() != 0:
            time.sleep(1000)
        kv = paceline.kvstore.create("dist_sync")
        kv.broadcast("w", np.ones(4, np.float32), kv.allocate(4))
        if kv.rank == 1:
            if os.fork() == 0:
                time.sleep(1000)
            os.kill(os.getpid(), signal.SIGKILL)
        kv.barrier()
    """
    job = launch(script, flags=["-s", 1, "--timeout", 1000], check=False)
    assert job.status != 0 and re.search(r"error: worker 1\b", job.output), job.output
