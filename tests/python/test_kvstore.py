"""The calls of a store, alone and in jobs."""

import gc
import pickle
import random
import re
import subprocess
import sys
import weakref
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import foreign_tensors as foreign
import paceline
from conftest import Launcher
from foreign_tensors import Foreign
from paceline import Error, UsageError, kvstore
from paceline.kvstore import KeyInit, KVStore, Optimizer, PushPull


def full(value: float, shape: Any = 4, dtype: Any = np.float32) -> Any:
    return np.full(shape, value, dtype)


def pulled(kv: KVStore, key: kvstore.Key, count: int = 4) -> list[float]:
    out = full(np.nan, count)
    kv.pull(key, out=out)
    return list(out)


@pytest.fixture
def kv() -> KVStore:
    store = kvstore.create("LOCAL")
    store.init("w", full(1))
    return store


def test_a_store_alone_is_a_job_of_one(kv: KVStore) -> None:
    assert (kv.type, kv.rank, kv.num_workers, kv.num_servers) == ("local", 0, 1, 0)
    assert kvstore.create().type == "device"
    assert kvstore.current() is None
    assert kv.is_capable("optimizer")
    assert re.fullmatch(r"\d+\.\d+\.\d+", paceline.__version__)


def test_lists_of_keys_and_of_values_follow_mxnet(kv: KVStore) -> None:
    kv.init([3, np.int64(5)], [full(0), [full(0)]])
    kv.push([3, 5], [[full(1), full(2)], full(7)], priority=-1)
    outs = [[full(0), full(0)], full(0)]
    kv.pull(["3", "5"], out=outs)
    assert np.array_equal(outs[0], full(3, (2, 4))) and list(outs[1]) == [7] * 4
    kv.push([3, 5, 3], [full(1), full(2), full(4)])
    assert (pulled(kv, 3), pulled(kv, 5)) == ([5] * 4, [2] * 4)
    in_place = [full(1), full(2)]
    kv.pushpull(3, in_place)
    assert np.array_equal(in_place, full(3, (2, 4)))


def test_an_optimizer_of_the_push_comes_before_the_keys_and_the_stores(kv: KVStore) -> None:
    kv.set_optimizer(Optimizer(learning_rate=0.5))
    kv.init_keys([KeyInit("own", full(1), Optimizer(learning_rate=2))])
    kv.push(["w", "own"], [full(1), full(1)])
    assert (pulled(kv, "w"), pulled(kv, "own")) == ([0.5] * 4, [-1] * 4)
    kv.exchange(PushPull("own", full(1), weight=2, optimizer=Optimizer(learning_rate=4))).wait()
    assert pulled(kv, "own") == [-9] * 4


def test_a_keys_state_is_set_and_read(kv: KVStore) -> None:
    kv.overwrite("w", "values", full(8))
    kv.overwrite("w", "first_moment", full(4), "sgd")
    kv.exchange(PushPull("w", full(1), optimizer=Optimizer(learning_rate=1, momentum=0.5)))
    moment = full(0)
    kv.inspect("w", "first_moment", moment).wait()
    assert (list(moment), pulled(kv, "w")) == ([3] * 4, [5] * 4)
    with pytest.raises(UsageError, match="no array 'momentum'"):
        kv.inspect("w", "momentum", moment)  # type: ignore[arg-type]


def test_an_overflow_is_skipped_and_told(kv: KVStore) -> None:
    kv.set_optimizer(Optimizer(learning_rate=1, rescale=0.25, skips_overflow=True))
    assert kv.exchange(PushPull("w", full(np.inf))).overflowed()
    assert not kv.exchange(PushPull("w", full(2))).overflowed()
    assert pulled(kv, "w") == [0.5] * 4


def test_an_overflow_in_a_later_key_skips_the_earlier_ones(kv: KVStore) -> None:
    kv.init("later", full(1))
    kv.set_optimizer(Optimizer(learning_rate=1, skips_overflow=True))
    for gradient, expected in (np.nan, 1), (1, 0):
        kv.push("w", full(1))
        kv.push("later", full(gradient))
        assert pulled(kv, "w") == pulled(kv, "later") == [expected] * 4


def test_a_whole_step_is_unscaled_and_clipped(kv: KVStore) -> None:
    kv.set_optimizer(Optimizer(learning_rate=1))
    step, out = kvstore.WholeStep(), full(9)
    pushed = kv.exchange(PushPull("w", full(40), out, reduction="per_worker", whole_step=step))
    with pytest.raises(Error, match="Commit the step"):
        pushed.wait()
    assert not kv.commit(step, max_norm=1, unscale=0.25).overflowed()
    pushed.wait()
    assert (step.norm, list(out)) == (20, pytest.approx([0.5] * 4))
    kv.exchange(PushPull("w", full(1), whole_step=kvstore.WholeStep()))  # the close must not hang


def test_mxnets_optimizers_are_read_by_their_attributes(kv: KVStore) -> None:
    common = dict.fromkeys(("clip_gradient", "lr_scheduler", "lr_mult", "wd_mult", "param_dict"))
    common |= {"__module__": "mxnet.optimizer.optimizer", "begin_num_update": 0}
    sgd = type("SGD", (), {**common, "lr": 0.5, "wd": 1.0, "rescale_grad": 0.25, "momentum": 0.5})()
    kv.set_optimizer(sgd)
    kv.push("w", full(4))
    kv.push("w", full(4))
    assert pulled(kv, "w") == [-1] * 4
    sgd.clip_gradient = 1
    with pytest.raises(NotImplementedError, match="clip_gradient"):
        kv.set_optimizer(sgd)


def test_any_kind_of_tensor_in_gives_the_same_values_in_any_kind_out(kv: KVStore) -> None:
    draw = random.Random(1)

    def make(values: Any) -> tuple[Any, Callable[[], Any]]:
        """A tensor that holds the values, and a way to read it."""
        kind = draw.choice(["numpy", "half", "array", "arena", "dlpack", "bfloat16"])
        held = values.astype(np.float16 if kind == "half" else np.float32)
        if kind == "array":
            plain = array("f", held.flat)
            return plain, lambda: np.array(plain)
        if kind == "arena":
            held = kv.allocate(values.shape)
            held[...] = values
        options: Any = {"version": draw.randrange(2), "device": (draw.choice([1, 3]), 0)}
        if kind == "dlpack":
            options["strides"] = draw.choice([None, [step // 4 for step in held.strides]])
            return Foreign(held.ctypes.data - 8, held.shape, offset=8, **options), held.ravel
        if kind == "bfloat16":
            bits = (held.ravel().view(np.uint32) >> 16).astype(np.uint16)
            tensor = Foreign(bits.ctypes.data, held.shape, dtype=foreign.BFLOAT16, **options)
            return tensor, lambda: (bits.astype(np.uint32) << 16).view(np.float32)
        return held, held.ravel

    for key in range(150):
        shape = [draw.choice([0, 1, 1, 2, 3, 7, 40]) for _ in range(draw.randrange(4))]
        values = np.asarray(np.random.default_rng(key).integers(-100, 100, shape))
        (value, _kept), (out, read) = make(values), make(np.zeros_like(values))
        kv.init(key, out)
        kv.pushpull(key, value, out)
        assert np.array_equal(read(), values.ravel()), (key, shape)
        assert getattr(value, "exports", 0) == getattr(out, "exports", 0) == 0


ONES = full(1, 8)
FROZEN = np.frombuffer(bytes(16), np.float32)


def described(shape: Any = (4,), **options: Any) -> Foreign:
    return Foreign(ONES.ctypes.data, shape, **options)


Refusal = tuple[Callable[[KVStore], object], type[Exception], str]
REFUSALS: list[Refusal] = [
    (lambda kv: kv.push("w", np.ones(4)), TypeError, "key 'w' holds float64"),
    (lambda kv: kv.push("w", full(1, 4, ">f4")), TypeError, "holds >f4"),
    (lambda kv: kv.push("w", full(1, 4, "M8[s]")), TypeError, "value for key 'w'"),
    (lambda kv: kv.push("w", bytes(16)), TypeError, "format 'B'"),
    (lambda kv: kv.push("w", [1.0] * 4), TypeError, "array or a tensor .* not float"),
    (lambda kv: kv.push("w", None), TypeError, "not NoneType"),
    (lambda kv: kv.push("w", []), Error, "no values"),
    (lambda kv: kv.push("w", ONES[::2]), ValueError, "not contiguous"),
    (lambda kv: kv.push("w", full(1, (2, 2)).T), ValueError, "not contiguous"),
    (lambda kv: kv.push("w", ONES), Error, "4 elements, but a tensor for it has 8"),
    (lambda kv: kv.push("w", [full(1), full(1, 4, "f2")]), Error, "differ in type"),
    (lambda kv: kv.pull("w", FROZEN), ValueError, "output for key 'w' is read-only"),
    (lambda kv: kv.pushpull("w", FROZEN), ValueError, "read-only"),
    (lambda kv: kv.pull("w", described(flags=foreign.READ_ONLY)), ValueError, "read-only"),
    (lambda kv: kv.pull("w", described(flags=foreign.COPIED)), ValueError, "read-only"),
    (lambda kv: kv.push("w", described(dtype=foreign.INT32)), TypeError, "must hold float32"),
    (lambda kv: kv.push("w", described(strides=[2])), ValueError, "not contiguous"),
    (lambda kv: kv.push("w", described(version=2)), TypeError, "DLPack 2"),
    (lambda kv: kv.push("w", described(device=(foreign.METAL, 0))), ValueError, "CUDA device"),
    (lambda kv: kv.pull("w"), TypeError, "needs `out`"),
    (lambda kv: kv.push(["w", "x"], [full(2), full(2)]), Error, "'x' was never initialised"),
    (lambda kv: kv.push(["w", "x"], [full(2)]), ValueError, "2 keys came with 1"),
    (lambda kv: kv.push(["w"], full(2)), TypeError, "needs a list"),
    (lambda kv: kv.push(1.5, full(2)), TypeError, "string or an integer, not float"),  # type: ignore[arg-type]
    (lambda kv: kv.init("w", full(2)), Error, "already initialised"),
    (lambda kv: kv.init("x", [full(2), full(2)]), ValueError, "one tensor"),
    (lambda kv: kv.broadcast("x", full(2), ONES), Error, "has 8"),
    (lambda kv: kv.init_keys([KeyInit("x", full(2), shape=(3,))]), Error, "has 3 elements"),
    (lambda kv: kv.exchange(PushPull("w", full(2), weight=-1)), Error, "weight -1"),
    (lambda kv: kv.exchange(PushPull("w", full(2), step=-1)), TypeError, "step cannot be -1"),
    (lambda kv: kv.exchange([]).done(float("nan")), ValueError, "timeout"),
    (lambda kv: Optimizer("adam", momentum=0.9), ValueError, "no use for momentum"),
    (lambda kv: Optimizer("assign", learning_rate=0.1), ValueError, "no use for learning_rate"),
    (lambda kv: kv.start_leases(3), Error, "only an async store"),
    (lambda kv: kv.set_optimizer(Optimizer("lamb")), ValueError, "no rule 'lamb'"),  # type: ignore[arg-type]
    (lambda kv: kv.set_optimizer("sgd"), TypeError, "builtins.str"),
    (lambda kv: kv.set_gradient_compression({"type": "1bit"}), ValueError, "'1bit'"),
    (lambda kv: kv.set_gradient_compression({"kind": "2bit"}), ValueError, "kind"),
    (lambda kv: kv.row_sparse_pull("w", full(0), row_ids=[0]), UsageError, "'w' is dense"),
    (lambda kv: kv.save_optimizer_states("f"), NotImplementedError, "save_optimizer_states"),
    (lambda kv: kv.allocate((2, -1)), ValueError, "side of -1"),
    (lambda kv: kv.allocate(1 << 40), Error, "cannot allocate"),
    (lambda kv: kv.report_step(0, samples=1, seconds=float("nan")), ValueError, "duration"),
    (lambda kv: kv.add_wait("input", 1e12), ValueError, "monotonic"),
    (lambda kv: pickle.dumps(kv), TypeError, "cannot be pickled"),
    (lambda _: kvstore.create("horovod"), UsageError, "horovod"),
    (lambda _: kvstore.create("dist_sync"), UsageError, "launch"),
]


@pytest.mark.parametrize(("call", "kind", "text"), REFUSALS)
def test_a_wrong_call_is_named_and_changes_nothing(
    kv: KVStore, call: Callable[[KVStore], object], kind: type[Exception], text: str
) -> None:
    with pytest.raises(kind, match=text):
        call(kv)
    assert pulled(kv, "w") == [1] * 4
    kv.init("x", FROZEN)


def test_each_push_of_a_bucket_has_its_own_optimizer(kv: KVStore) -> None:
    kv.init(list(range(5)), [full(0)] * 5)
    kv.set_optimizer(Optimizer(learning_rate=5))
    slow, fast = Optimizer(learning_rate=1), Optimizer(learning_rate=2)
    rules = [slow, slow, None, fast, slow]
    kv.exchange([PushPull(key, full(-1), optimizer=rule) for key, rule in enumerate(rules)])
    assert [pulled(kv, key)[0] for key in range(5)] == [1, 1, 5, 2, 1]


def test_a_key_may_start_as_zeros_that_are_never_sent(launch: Launcher) -> None:
    job = launch("""
        import numpy as np, paceline, pytest
        from paceline.kvstore import KeyInit, PushPull

        kv = paceline.kvstore.create(shared_memory=False)
        with pytest.raises(TypeError, match="not NoneType"):
            kv.init_keys([KeyInit("no shape", None)])
        kv.init_keys([KeyInit(n, None, shape=(100, n), saved=False) for n in (1, 10_000)])
        out = np.ones(100, np.float32)
        kv.pull(1, out)
        assert not out.any()
        # The other worker takes part with no values, and asks for none.
        mine = PushPull(1, out + 3, out, reduction="mean")
        kv.exchange(mine if kv.rank else PushPull(1, None, weight=0, reduction="mean")).wait()
        assert (out == 3 * kv.rank).all()
        # Servers that are slow to hear of many keys know them before anybody may push one.
        for turn in range(10):
            names = [f"{turn} {number:0500}" for number in range(2000)]
            kv.init_keys([KeyInit(name, None, shape=(1,), saved=False) for name in names])
            kv.exchange(PushPull(names[-1], None, weight=0)).wait()
    """)
    shards = job.summary["shards"]
    assert sum(shard["bytes"] for shard in shards) == 4 * (100 * 10_001 + 10 * 2000)
    assert sum(shard["bytes_received"] for shard in shards) == 400
    assert not (job.run / "model.safetensors").exists()


def test_views_of_pytorch_keep_their_values_or_are_refused(kv: KVStore) -> None:
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16):
        odd = torch.frombuffer(bytearray(17), dtype=dtype, count=4, offset=1)
        kv.pushpull("w", full(3), odd)
        kv.push("w", [odd, odd])
        assert pulled(kv, "w") == [6] * 4
    negated = torch.tensor([1 + 2j]).conj().imag
    assert negated.is_neg() and negated.is_contiguous()
    kv.init("sign", negated)
    assert pulled(kv, "sign", 1) == [-2]
    with pytest.raises(UsageError, match="resolve_neg"):
        kv.pull("sign", negated)
    with pytest.raises(UsageError, match="resolve_neg"):
        kv.all_reduce("sign", torch.tensor([2j], dtype=torch.complex128).conj().imag)
    with pytest.raises(TypeError, match="conjugate"):
        kv.broadcast_bytes("sign", torch.tensor([2j]).conj())
    for strided in (torch.ones(1).expand(4), torch.ones(2, 2).T, torch.ones(8)[::2]):
        with pytest.raises(UsageError, match="not contiguous"):
            kv.push("w", strided)


def test_allocated_memory_keeps_its_store() -> None:
    memory = kvstore.create().allocate((1000, 3))[10:]
    gc.collect()
    memory += 1
    assert memory.sum() == 2970


def test_tensors_of_dropped_tickets_do_not_pile_up(kv: KVStore) -> None:
    seen = []
    for _ in range(500):
        value = full(1)
        seen.append(weakref.ref(value))
        kv.exchange(PushPull("w", value))
    del value
    assert sum(ref() is not None for ref in seen) <= 34
    kv.wait_all()
    assert not any(ref() is not None for ref in seen)


def test_a_closed_store_says_so(kv: KVStore) -> None:
    calls = []
    kv.before_close(lambda: calls.append(pulled(kv, "w")))
    kv.close()
    kv.close()
    assert calls == [[1] * 4]
    with pytest.raises(Error, match="closed"):
        kv.push("w", full(1))


def test_the_module_exports_only_its_entry() -> None:
    command = ["nm", "--dynamic", "--defined-only", str(sys.modules["paceline._native"].__file__)]
    symbols = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert symbols.split()[2::3] == ["PyInit__native"]


def test_workers_exchange_as_in_mxnet_and_get_a_summary(launch: Launcher) -> None:
    job = launch("""
        import threading, time, weakref
        import numpy as np, paceline, pytest
        from paceline.kvstore import KeyInit, Optimizer, PushPull

        def full(value, count=4):
            return np.full(count, value, np.float32)

        kv = paceline.kvstore.create("dist_device_sync")
        assert kv is paceline.kvstore.current()
        assert (kv.num_workers, kv.num_local_workers, kv.local_rank) == (2, 2, kv.rank)
        with pytest.raises(paceline.UsageError, match="joined its job already"):
            paceline.kvstore.create()
        kv.describe({"flavour": "mint"}, local_settings={"rank": kv.rank}, total_steps=5)
        small, big = full(-1), full(-1, 300_000)
        kv.broadcast([3, 99], [full(kv.rank + 1), full(kv.rank + 1, big.size)], out=[small, big])
        assert (small == 1).all() and (big == 1).all()

        # A push waits for nobody, and its value is free at once, also while it is queued.
        kv.barrier() if kv.rank else None
        for _ in range(2):
            big[:] = kv.rank + 1
            kv.push(99, big)
            big[:] = np.nan
        None if kv.rank else kv.barrier()
        kv.pull(99, big)
        assert (big == 3).all()

        # The store keeps what the script drops, and a waiting thread leaves the GIL to others.
        kv.barrier() if kv.rank else None
        value = full(10 * kv.rank + 2)
        alive = weakref.ref(value)
        ticket = kv.exchange(PushPull(3, value, small, weight=1 + 2 * kv.rank, reduction="mean"))
        del value
        waiter = threading.Thread(target=ticket.wait)
        waiter.start()
        if kv.rank == 0:
            assert not ticket.done(0.01) and alive() is not None
            kv.barrier()
        waiter.join()
        assert (small == 9.5).all() and alive() is None

        matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
        kv.init_keys([KeyInit("matrix", matrix, axis_order=(1, 0)), KeyInit("coded", full(0))])
        kv.set_optimizer(Optimizer(learning_rate=1))
        kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
        for step in kv.timed(range(5)):
            kv.pushpull("coded", full(0.25), out=small)
            assert (small == -((step + 1) // 2)).all()
            kv.report_step(step, samples=8, seconds=0.01, metrics={"accuracy": 6})
        kv.report_epoch(0, seconds=0.05)
        kv.report_validation(0, samples=10, metrics={"accuracy": 4 + kv.rank})
        kv.warn("mind the gap")
        kv.before_close(lambda: print("last words of", kv.rank))
    """)
    assert all(text in job.output for text in ("mint", "mind the gap", "last words of 1"))
    assert (job.run / "report.html").exists() and job.summary["verdict"]["text"]
    expected = {"steps": 5, "samples": 80, "train_accuracy": 0.75, "val_accuracy": 0.45}
    assert {name: job.summary[name] for name in expected} == expected
    model = (job.run / "model.safetensors").read_bytes()
    assert array("f", [0, 3, 1, 4, 2, 5]).tobytes() in model


def test_an_async_loop_stops_and_resumes(launch: Launcher) -> None:
    script = """
        import json, sys
        import numpy as np, paceline
        from paceline.kvstore import Optimizer

        kv = paceline.kvstore.create("dist_async", wire_dtype="float16", shared_memory=False)
        weights = np.zeros(4, np.float32)
        kv.set_optimizer(Optimizer(learning_rate=1))
        kv.broadcast("w", weights, weights)
        if kv.resumed:
            assert (weights == kv.resumed.step).all()
            kv.start_leases(json.loads(kv.resumed.program_state)["next"])
        terms = kv.regroup(0)
        while not terms.stop and terms.step < int(sys.argv[1]):
            limit = terms.step + 10
            while (step := kv.lease_below(limit)) is not None and kv.begin_step(step):
                kv.pushpull("w", np.full(4, -1, np.float32), weights)
                kv.report_step(step, samples=1, seconds=0.001)
            terms = kv.regroup(0)
            if terms.step == 20 and not kv.resumed:
                kv.request_stop()
                terms = kv.regroup(0)
        kv.checkpoint(terms.step, json.dumps({"next": terms.next_lease}))
        kv.pull("w", weights)
        print("reached", int(weights[0]), "from", kv.resumed and kv.resumed.step)
    """
    stopped = launch(script, 1000, check=False)
    assert stopped.status != 0 and "reached 20 from None" in stopped.output, stopped.output
    assert "Traceback" not in stopped.output
    assert "reached 40 from 20" in launch(script, 40, flags=["--resume", stopped.run]).output


def test_checkpoint_steps_is_followed_by_the_manuals_loop_and_refused_by_one_that_ignores_it(
    launch: Launcher,
) -> None:
    page = (Path(__file__).parents[2] / "docs/store.md").read_text()
    loop = re.findall(r"```py\n(.*?)```", page, re.DOTALL)[0].replace("5000", "25")
    job = launch(loop, flags=["--checkpoint-steps", 10])
    assert (job.run / "checkpoints/step-00000020").is_dir(), job.output
    job = launch(
        loop.replace("kv.checkpoint_steps", "0"), flags=["--checkpoint-steps", 10], check=False
    )
    assert "--checkpoint-steps 10 would save nothing" in job.summary["error"], job.output


def test_the_manuals_snippets_run_as_one_script(launch: Launcher) -> None:
    page = (Path(__file__).parents[2] / "docs/store.md").read_text()
    job = launch("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert len(re.findall(r"\] 0\.50$", job.output, re.MULTILINE)) == 2, job.output
    assert job.summary["samples"] == 2 * 40 * 32
