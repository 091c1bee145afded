"""Embeddings with sparse=True. The GPU kit's scenarios compare them with plain PyTorch."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

from paceline import UsageError, kvstore
from paceline.torch import DistributedOptimizer

LARGE_TABLE = """
    import os, socket, struct, sys, torch, torch.distributed as dist
    from torch import nn

    def bytes_on_sockets():
        total = 0
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            try:
                with socket.socket(fileno=os.dup(descriptor)) as each:
                    info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            except OSError:
                continue
            total += sum(struct.unpack_from("QQ", info, 120))  # acknowledged, and received
        return total

    way, rows, rank = sys.argv[1], int(sys.argv[2]), int(os.environ["RANK"])
    table = nn.Embedding.from_pretrained(torch.zeros(rows, 48), freeze=False, sparse=True)
    model = nn.Sequential(table)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    if way == "ddp":
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    else:
        import paceline.torch
        paceline.kvstore.create("dist_async" if way == "async" else None, shared_memory=False)
        update = "workers" if way == "workers" else "servers"
        optimizer = paceline.torch.DistributedOptimizer(optimizer, model, update=update)
    for step in range(23):
        if step == 3:
            before = bytes_on_sockets()
        optimizer.zero_grad()
        model(torch.arange(50) * (rows // 50) + 2 * step + rank).sum().backward()
        optimizer.step()
    per_step = (bytes_on_sockets() - before) / 20
    assert 50 * 192 < per_step < 60_000, per_step
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "length"),
    [("workers", 1_000_000), ("ddp", 50_000), ("servers", 50_000), ("async", 50_000)],
)
def test_a_large_table_costs_kilobytes_a_step_and_is_saved_once(launch, way, length):
    job = launch(LARGE_TABLE, way, length)
    assert job.summary["observed"] is None and "warning" not in job.output, job.output
    saved = load_file(job.run / "model.safetensors")
    assert list(saved) == ["0.weight"]
    rows = saved["0.weight"].view(50, -1, 48)
    assert rows[:, :46].eq(-1 if way == "async" else -0.5).all() and not rows[:, 46:].any()


DIGESTS = """
    import sys, torch
    from paceline.torch import DistributedOptimizer, _digest

    _digest._PIECE, _digest._EVERY_STEPS = 64, 4
    sizes, digest_of = [], _digest._digest_of
    _digest._digest_of = lambda tensor: sizes.append(tensor.numel()) or digest_of(tensor)
    model = torch.nn.Embedding(64, 4, sparse=True)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for step in range(60):
        optimizer.zero_grad()
        model(torch.tensor([step])).sum().backward()
        optimizer.step()
        if step == 1 and optimizer.store.rank == 1:
            model.weight.data[60:] *= 1 + 1e-6
        if step == 20:
            assert sizes == [256] + [64] * 6, sizes
            assert optimizer._job.members.agree("mended", model.weight.flatten().tolist())
            model.weight.data[63] += optimizer.store.rank
"""


@pytest.mark.slow
def test_the_rows_of_a_large_table_take_turns_to_be_compared_and_mended(launch):
    job = launch(DIGESTS, check=False)
    assert job.status != 0 and "more than rounding in 'weight' after step 28" in job.output


@pytest.mark.slow
def test_a_table_that_one_worker_has_changed_ends_the_job(launch):
    script = """
        import torch
        from paceline.torch import DistributedOptimizer

        model = torch.nn.Embedding(4, 2, sparse=True)
        own = torch.optim.SGD(model.parameters(), 1)
        optimizer = DistributedOptimizer(own, model, update="servers")
        model.weight.data[3] += optimizer.store.rank
        optimizer.step()
    """
    job = launch(script, check=False)
    assert job.status != 0 and "workers disagree on 'weight'" in job.output, job.output


@pytest.fixture
def store():
    with kvstore.create("local") as store:
        yield store


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda p: optim.SGD(p, 1, momentum=0.9), {}, "SGD with momentum on a sparse weight"),
        (lambda p: optim.SGD(p, 1, weight_decay=0.1), {}, "weight_decay on a sparse weight"),
        (optim.Adagrad, {}, "must hold only weights with sparse gradients"),
        (lambda p: optim.SGD(p, 1), {"max_norm": 1}, "'0' has max_norm"),
    ],
)
def test_what_the_servers_cannot_do_by_row_is_refused_at_once(store, make, options, message):
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True, **options), nn.Linear(2, 1))
    with pytest.raises(UsageError, match=message):
        DistributedOptimizer(make(model.parameters()), model, update="servers", store=store)


@pytest.mark.parametrize(
    ("kind", "sparse", "factor", "limit", "message"),
    [
        (optim.Adam, True, 1, None, "'weight' has a sparse gradient, which Adam"),
        (optim.SparseAdam, False, 1, None, "'weight' has a dense gradient, which SparseAdam"),
        (optim.SparseAdam, True, torch.nan, None, "'weight'.*NaN|NaN.*'weight'"),
        (optim.SparseAdam, True, torch.inf, 1, "'weight' has a NaN or an infinity"),
    ],
)
def test_a_wrong_gradient_changes_nothing_on_the_servers(
    store, kind, sparse, factor, limit, message
):
    model = nn.Embedding(4, 2, sparse=sparse)
    before = model.weight.detach().clone()
    optimizer = DistributedOptimizer(
        kind(model.parameters()), model, update="servers", store=store, max_grad_norm=limit
    )
    with pytest.raises(RuntimeError, match=message):
        (model(torch.tensor([1])).sum() * factor).backward()
        optimizer.step()
    assert torch.equal(model.weight, before)
    for table in store.tables:
        assert torch.equal(torch.from_numpy(table.read(list(range(4)))), before)


@pytest.mark.parametrize(
    ("options", "length", "message"),
    [({"max_norm": 1}, 4, "has max_norm"), ({}, 3, r"'weight' now has the shape \(3, 2\)")],
)
def test_a_weight_that_comes_not_to_suit_its_table_is_refused(store, options, length, message):
    model = nn.Embedding(4, 2, sparse=True, **options).requires_grad_(not options)
    own = optim.SGD(model.parameters(), 1)
    optimizer = DistributedOptimizer(own, model, update="servers", store=store)
    model.weight.data = model.weight.data[:length]
    model.requires_grad_(True)(torch.tensor([1])).sum().backward()
    with pytest.raises(UsageError, match=message):
        optimizer.step()


def test_a_lone_worker_clips_repeated_rows_by_the_norm_of_their_sum(store):
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    own = optim.SGD(model.parameters(), 1)
    optimizer = DistributedOptimizer(own, model, store=store, max_grad_norm=1)
    model(torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == 5
    torch.testing.assert_close(model.weight.flatten(), torch.tensor([-0.6, 0, -0.8]))


def test_a_plain_parameter_with_sparse_gradients_is_served_whole_with_a_warning(store, monkeypatch):
    warnings = []
    monkeypatch.setattr(type(store), "warn", lambda _, text: warnings.append(text))
    model = nn.ParameterDict({"rows": nn.Parameter(torch.zeros(3, 1))})
    own = optim.SGD(model.parameters(), 1)
    optimizer = DistributedOptimizer(own, model, update="servers", store=store)
    for _ in range(2):
        nn.functional.embedding(torch.tensor([1, 1]), model["rows"], sparse=True).sum().backward()
        optimizer.step()
    assert model["rows"].flatten().tolist() == [0, -4, 0]
    assert len(warnings) == 1 and "all its rows travel" in warnings[0]
