"""MXNet's row-sparse keys, with each library's values."""

import subprocess
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from conftest import ROOT, TIMEOUT, Launcher
from paceline import Error, UsageError, kvstore
from paceline.kvstore import KVStore, Optimizer, RowSparse

SHAPE = (4, 2, 3)
MXNET = ROOT / ".peers/mxnet/bin/python"


def sparse(rows: dict[int, float], shape: Any = SHAPE, dtype: Any = np.float32) -> RowSparse:
    data = np.ones((len(rows), *shape[1:]), dtype)
    data.T[...] = list(rows.values())
    return RowSparse(list(rows), data, shape)


def firsts(tensor: Any) -> list[float]:
    """A value for each row, whose elements must be equal."""
    dense = tensor.to_dense() if isinstance(tensor, RowSparse) else tensor
    flat = dense.reshape(len(dense), -1)
    assert (flat == flat[:, :1]).all()
    return list(flat[:, 0])


def held(kv: KVStore, key: str = "w") -> list[float]:
    kv.row_sparse_pull(key, out := RowSparse.zeros(SHAPE), row_ids=range(4))
    return firsts(out)


@pytest.fixture
def kv() -> KVStore:
    store = kvstore.create("local")
    store.init(["w", "dense"], [sparse({3: 4, 0: 1}), np.ones(SHAPE, np.float32)])
    return store


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_pull_gives_the_rows_asked_for_and_zeros(kv: KVStore, dtype: Any) -> None:
    kv.init(7, sparse({1: 2, 2: 3}, dtype=dtype))
    rows, dense, other = sparse({1: 9}, dtype=dtype), np.full(SHAPE, 9, dtype), sparse({})
    kv.row_sparse_pull("w", [rows, dense], row_ids=np.array([[3.0, 2], [3, 3]]))
    assert firsts(rows) == firsts(dense) == [0, 0, 0, 4]
    assert (list(rows.indices), rows.data.shape, rows.data.dtype) == ([2, 3], (2, 2, 3), dtype)
    kv.row_sparse_pull(["w", 7], [[rows, dense], other], row_ids=[[0], [], [2]])
    assert (firsts(rows), firsts(dense), firsts(other)) == ([1, 0, 0, 0], [0] * 4, [0, 0, 3, 0])
    kv.row_sparse_pull([7, "w"], [[rows, dense], other], row_ids=[[1], [3]])
    assert firsts(rows) == firsts(dense) == [0, 2, 0, 0] and firsts(other) == [0, 0, 0, 4]
    kv.row_sparse_pull("w", rows, row_ids=[])
    assert rows.data.shape == (0, 2, 3)


def test_without_an_optimizer_the_sum_replaces_the_whole_value(kv: KVStore) -> None:
    dense = np.full(SHAPE, 5, np.float32)
    kv.push(["w", "dense"], [[sparse({1: 1, 3: 2}), sparse({1: 4})], dense])
    kv.pull("dense", out := np.zeros_like(dense))
    assert (held(kv), firsts(out)) == ([0, 5, 0, 2], [5] * 4)
    kv.push("w", sparse({}))
    assert held(kv) == [0] * 4


@pytest.mark.parametrize(
    "optimizer",
    [
        Optimizer("sgd", 0.1, momentum=0.9, weight_decay=0.1, rescale=0.5),
        Optimizer("nag", 0.1, momentum=0.9, weight_decay=0.1),
        Optimizer("adam", 0.1, weight_decay=0.1, epsilon=0.01),
    ],
)
def test_pushed_rows_move_as_a_dense_key_does_and_the_others_stay(
    kv: KVStore, optimizer: Optimizer
) -> None:
    kv.set_optimizer(optimizer)
    for gradient in 1, -3, 0.5:
        kv.push(["w", "dense"], [sparse({0: gradient}), np.full(SHAPE, gradient, np.float32)])
    kv.pull("dense", out := np.zeros(SHAPE, np.float32))
    assert held(kv) == [pytest.approx(out.flat[0], abs=1e-5), 0, 0, 4]


def test_pull_ignores_a_row_sparse_output_unless_told_not_to(kv: KVStore) -> None:
    rows, dense = sparse({1: 9}), np.zeros(SHAPE, np.float32)
    with pytest.warns(UserWarning, match="key 'w'. Use row_sparse_pull"):
        kv.pull(["w", "dense"], [rows, dense])
    assert (firsts(rows), firsts(dense)) == ([0, 9, 0, 0], [1] * 4)
    kv.pull("w", [rows, dense], ignore_sparse=False)
    assert firsts(rows) == firsts(dense) == [1, 0, 0, 4]


def push_under(optimizer: Optimizer) -> Callable[[KVStore], object]:
    return lambda kv: (kv.set_optimizer(optimizer), kv.push("w", sparse({0: 1})))


REFUSALS: list[tuple[Callable[[KVStore], object], type[Exception], str]] = [
    (lambda kv: kv.push("w", sparse({4: 1})), UsageError, "'w' has no row 4"),
    (lambda kv: kv.push("w", sparse({0: 1}, (5, 2, 3))), UsageError, r"'w' has shape \(4, 2, 3\)"),
    (lambda kv: kv.push("w", [sparse({}), np.ones(SHAPE, "f")]), UsageError, "in part dense"),
    (lambda kv: kv.push("w", np.ones(SHAPE, "f")), UsageError, "'w' is a table or row-sparse"),
    (lambda kv: kv.push("dense", sparse({0: 1})), UsageError, "'dense' is dense"),
    (lambda kv: kv.push(["w", "dense"], [sparse({}), np.ones(1, "f")]), Error, "has 24 elements"),
    (lambda kv: kv.init(["x", "y"], [sparse({}), np.ones(1)]), TypeError, "'y' holds float64"),
    (lambda kv: kv.init(["x", "x"], [sparse({}), np.ones(1, "f")]), UsageError, "'x' is given"),
    (lambda kv: kv.pushpull("w", sparse({0: 1})), UsageError, "pushpull takes only dense"),
    (lambda kv: kv.broadcast("x", sparse({}), sparse({})), UsageError, "broadcast takes only"),
    (lambda kv: kv.init("w", sparse({})), Error, "already initialised"),
    (lambda kv: kv.pull("x", sparse({}), ignore_sparse=False), Error, "'x' was never initialised"),
    (lambda kv: kv.row_sparse_pull("w", sparse({})), TypeError, "row_ids"),
    (lambda kv: kv.row_sparse_pull("w", sparse({}), row_ids=[0.5]), UsageError, "no row 0.5"),
    (lambda kv: kv.row_sparse_pull("w", sparse({}), row_ids=[[0], [1]]), UsageError, "2 lists"),
    (lambda kv: kv.row_sparse_pull("w", np.ones(5, "f"), row_ids=[0]), UsageError, "'w' has shape"),
    (push_under(Optimizer("adamw")), UsageError, "rows of 'w': only sgd, nag and adam"),
    (push_under(Optimizer(skips_overflow=True)), UsageError, "rows of 'w'.* overflow"),
]


@pytest.mark.parametrize(("call", "kind", "text"), REFUSALS)
def test_a_wrong_call_is_named_and_changes_nothing(
    kv: KVStore, call: Callable[[KVStore], object], kind: type[Exception], text: str
) -> None:
    with pytest.raises(kind, match=text):
        call(kv)
    assert held(kv) == [1, 0, 0, 4] and len(kv.tables) == 1


@pytest.mark.slow
def test_pytorchs_sparse_tensors_go_in_and_come_out(device: str) -> None:
    torch = pytest.importorskip("torch")
    kv = kvstore.create()
    kv.set_optimizer(Optimizer(learning_rate=1))
    for key, dtype in enumerate([torch.float32, torch.float16, torch.bfloat16]):
        layer = torch.nn.Embedding(5, 3, sparse=True, device=device, dtype=dtype)
        first = torch.eye(5, 3, device=device, dtype=dtype)
        kv.init(key, first.to_sparse())
        ids = torch.tensor([4, 1, 4], device=device)
        layer(ids).sum().backward()
        kv.push(key, layer.weight.grad)
        rows = first.to_sparse()
        kv.row_sparse_pull(key, [rows, layer.weight], row_ids=ids)
        expected = [[0, 0, 0], [-1, 0, -1], [0, 0, 0], [0, 0, 0], [-2, -2, -2]]
        assert rows.to_dense().tolist() == layer.weight.tolist() == expected
        assert rows.dtype == dtype and rows.indices().tolist() == [[1, 4]]


@pytest.mark.slow
@pytest.mark.skipif(not MXNET.exists(), reason="MXNet is not installed")
def test_mxnets_arrays_give_what_its_own_store_gives() -> None:
    script = """
        import mxnet as mx, numpy as np, paceline

        def train(kv, optimizer):
            draw = np.random.RandomState(0)
            def some_rows():
                rows = draw.rand(6, 2, 2) * (draw.rand(6, 1, 1) < 0.5)
                return mx.nd.array(rows).tostype("row_sparse")
            kv.init("w", mx.nd.ones((6, 2, 2)).tostype("row_sparse"))
            if optimizer:
                kv.set_optimizer(optimizer())
            for _ in range(6):
                kv.push("w", [some_rows(), some_rows()])
                out = some_rows()
                kv.row_sparse_pull("w", out=out, row_ids=mx.nd.array(draw.randint(6, size=6)))
                yield out.asnumpy()

        for optimizer in (
            None,
            lambda: mx.optimizer.SGD(learning_rate=0.1, momentum=0.9, wd=0.1, rescale_grad=0.5),
            lambda: mx.optimizer.Adam(learning_rate=0.1, wd=0.1),
        ):
            ours = list(train(paceline.kvstore.create("local"), optimizer))
            theirs = list(train(mx.kv.create("local"), optimizer))
            np.testing.assert_allclose(ours, theirs, atol=1e-5)

        kv = paceline.kvstore.create()
        kv.init("h", mx.nd.ones((3, 2), dtype="float16").tostype("row_sparse"))
        outs = [mx.nd.ones((3, 2), dtype="float16").tostype(s) for s in ("row_sparse", "default")]
        for ids, expected in ([1], [0, 1, 0]), ([], [0, 0, 0]):
            kv.row_sparse_pull("h", outs, row_ids=mx.nd.array(ids))
            assert all(list(out.asnumpy()[:, 0]) == expected for out in outs)
    """
    command = [MXNET, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    if "cannot import name '_native'" in done.stderr:
        pytest.skip("MXNet has another version of Python than this build")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_the_workers_of_a_job_update_rows_together(launch: Launcher, store: str) -> None:
    launch(
        f"""
        import numpy as np, paceline, pytest
        from paceline.kvstore import Optimizer, RowSparse

        kv = paceline.kvstore.create("{store}", wire_dtype="float16")
        kv.set_gradient_compression(dict(type="2bit"))
        for key, dtype in enumerate([np.float32, np.float16]):
            kv.init(key, RowSparse([0, 1], np.full((2, 3), 1 + kv.rank, dtype), (2, 3)))
            mine = RowSparse([kv.rank % 2], np.full((1, 3), 1 + kv.rank, dtype), (2, 3))
            if kv.is_async and key == 0:
                with pytest.raises(paceline.UsageError, match="call set_optimizer"):
                    kv.push(key, mine)
            kv.set_optimizer(Optimizer(learning_rate=-1, rescale=2))
            out = RowSparse.zeros((2, 3), dtype)
            for round in 1, 2, 3:
                kv.push(key, mine)
                if kv.is_async:
                    kv.barrier()
                kv.row_sparse_pull(key, out, row_ids=[1, 0, 1])
                assert out.data.tolist() == [[1 + 8 * round] * 3, [1 + 4 * round] * 3]
                if kv.is_async:
                    kv.barrier()
        with pytest.raises(paceline.UsageError, match="takes no ignore_sparse=False"):
            kv.pull(0, out, ignore_sparse=False)
        with pytest.raises(paceline.Error, match="never initialised"):
            kv.pull("invalid", out, ignore_sparse=False)
        """,
        workers=3,
        flags=["-s", 2],
    )
