"""All-reduces and broadcasts of bytes, alone and in jobs."""

from collections.abc import Callable

import numpy as np
import pytest

import foreign_tensors as foreign
from conftest import Launcher
from foreign_tensors import Foreign
from paceline import Error, kvstore
from paceline.kvstore import KVStore

COUNTS = np.arange(4)
FROZEN = np.frombuffer(bytes(8), np.int64)
ON_A_GPU = Foreign(COUNTS.ctypes.data, (4,), device=(foreign.CUDA, 0))

REFUSALS: list[tuple[Callable[[KVStore], object], type[Exception], str]] = [
    (lambda kv: kv.all_reduce("c", np.ones(4, "f4")), TypeError, "'c' holds float32.*int64 or"),
    (lambda kv: kv.all_reduce("c", np.ones(4, "u8")), TypeError, "holds uint64"),
    (lambda kv: kv.all_reduce("c", np.ones(4, ">i8")), TypeError, "holds >i8"),
    (lambda kv: kv.all_reduce("c", COUNTS[::2]), ValueError, "not contiguous"),
    (lambda kv: kv.all_reduce("c", FROZEN), ValueError, "read-only"),
    (lambda kv: kv.all_reduce("c", np.ones(2**17 + 1)), ValueError, "the limit is 131072"),
    (lambda kv: kv.all_reduce("c", COUNTS, "mean"), ValueError, "no operation 'mean'"),  # type: ignore[arg-type]
    (lambda kv: kv.all_reduce("", COUNTS), ValueError, "needs a name"),
    (lambda kv: kv.broadcast_bytes("c", COUNTS, 1), ValueError, "root 1 among 1 worker"),
    (lambda kv: kv.broadcast_bytes("c", COUNTS[::-1]), ValueError, "not contiguous"),
    (lambda kv: kv.broadcast_bytes("c", np.array([None])), TypeError, "holds object"),
    (lambda kv: kv.broadcast_bytes("c", "text"), TypeError, "broadcast 'c' must be an array"),
    (lambda kv: kv.broadcast_bytes("c", ON_A_GPU), ValueError, "must be on the host$"),
]


@pytest.mark.parametrize(("call", "kind", "text"), REFUSALS)
def test_a_wrong_call_is_named(
    call: Callable[[KVStore], object], kind: type[Exception], text: str
) -> None:
    with pytest.raises(kind, match=text):
        call(kvstore.create())


def test_a_worker_alone_keeps_its_values_until_it_closes() -> None:
    kv, values = kvstore.create(), np.arange(3)
    assert kv.all_reduce("c", values).done() and kv.broadcast_bytes("c", b"read-only").done()
    assert list(values) == [0, 1, 2]
    kv.close()
    with pytest.raises(Error, match="closed"):
        kv.all_reduce("c", values)


@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_values_arrive_exactly_and_stay_off_the_servers(launch: Launcher, store: str) -> None:
    script = """
        import sys, weakref
        import numpy as np, paceline, pytest

        kv = paceline.kvstore.create(sys.argv[1], wire_dtype="float16")
        rank = kv.rank

        def noise(size):
            return np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)

        # Names come in any order, and calls under one name take turns.
        calls = {
            "sum": np.full(2**17, 2**60 + rank),
            "min": np.frombuffer(bytearray(9), np.float64, offset=1),
            "max": np.array(rank),
        }
        calls["min"][0] = 0.1 + rank
        tickets = [kv.all_reduce(op, calls[op], op) for op in np.roll(list(calls), rank).tolist()]
        turns = [np.array([turn]) for turn in range(40)]
        tickets += [kv.all_reduce("turns", each) for each in turns]
        [ticket.wait() for ticket in reversed(tickets)]
        assert (calls["sum"] == 3 * 2**60 + 3).all() and calls["min"] == 0.1 and calls["max"] == 2
        assert np.array_equal(np.concatenate(turns), 3 * np.arange(40))

        sizes = [0, 1, 70_001, 2**20, 2**25 + 3]
        buffers = [noise(size) if rank == 1 else bytearray(size) for size in sizes]
        for buffer in buffers:
            kv.broadcast_bytes("bytes", buffer, root=1)
        kv.wait_all()
        assert all(bytes(buffer) == noise(len(buffer)).tobytes() for buffer in buffers)
        if rank != 1:
            with pytest.raises(ValueError, match="read-only"):
                kv.broadcast_bytes("bytes", b"fixed", root=1)

        # The store keeps what the script drops, and closes only once that is sent.
        kv.barrier() if rank else None
        last = np.array([1])
        alive, ticket = weakref.ref(last), kv.all_reduce("last", last)
        del last
        if rank == 0:
            assert not ticket.done(0.01) and alive() is not None
            kv.barrier()
        if rank == 2:
            kv.all_reduce("made by one", np.array([1]), partial=True)
    """
    job = launch(script, store, workers=3, flags=["-s", 2])
    for shard in job.summary["shards"]:
        assert shard["bytes"] == 0 and shard["bytes_received"] > 2**23
    assert not (job.run / "model.safetensors").exists()


FAULTS = {
    "kv.all_reduce('c', np.zeros(1 + kv.rank)).wait()": "workers disagree on all-reduce 'c'",
    "kv.broadcast_bytes('c', bytearray(2**21 + kv.rank))": "workers disagree on broadcast 'c'",
    "kv.rank or kv.all_reduce('c', np.zeros(1)).wait()": "still wait for it in all-reduce 'c'",
    "kv.broadcast_bytes('c', bytearray(1)).wait() if kv.rank else os._exit(3)": "worker 0",
}


@pytest.mark.parametrize("call", FAULTS)
def test_a_call_that_cannot_end_fails_the_job(launch: Launcher, call: str) -> None:
    script = f"import os, numpy as np, paceline\nkv = paceline.kvstore.create()\n{call}"
    job = launch(script, flags=["-s", 1, "--max-restarts", 0], check=False)
    assert job.status != 0 and FAULTS[call] in job.summary["error"], job.output


def test_calls_go_on_among_the_workers_that_are_left(launch: Launcher) -> None:
    script = """
        import os, signal
        import numpy as np, paceline, pytest

        kv = paceline.kvstore.create("dist_sync")
        kv.regroup(0)
        kv.barrier()
        if kv.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks, buffer = np.array([10**kv.rank]), bytearray([kv.rank])
        kv.all_reduce("ranks", ranks).wait()
        with pytest.raises(paceline.kvstore.RootLost, match="broadcast 'b'"):
            kv.broadcast_bytes("b", buffer).wait()
        assert buffer[0] == kv.rank
        kv.regroup(0)
        kv.broadcast_bytes("b", buffer).wait()
        print("got", ranks[0], "and", buffer[0])
    """
    job = launch(script, workers=3, flags=["-s", 1, "--min-workers", 1, "--max-restarts", 0])
    assert job.output.count("got 110 and 1") == 2


def test_a_wait_for_a_slow_worker_reaches_the_verdict(launch: Launcher) -> None:
    job = launch("""
        import time
        import numpy as np, paceline

        kv = paceline.kvstore.create()
        for step in range(12):
            began = time.monotonic()
            time.sleep(0.1 * kv.rank)
            kv.all_reduce("c", np.zeros(1)).wait()
            kv.report_step(step, samples=1, seconds=time.monotonic() - began)
    """)
    assert job.summary["bottleneck"] == "straggler", job.output
