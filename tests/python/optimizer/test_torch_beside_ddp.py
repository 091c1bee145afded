"""DistributedOptimizer in a script that also has torch.distributed, and perhaps DDP."""

import pytest
import torch
import torch.distributed as dist

from bench.harness.peers import peer_python
from conftest import ROOT, Launcher
from paceline import UsageError, kvstore
from paceline.torch import DistributedOptimizer

BESIDE = """
    import contextlib, itertools, sys
    import pytest, torch
    from torch import nn
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
    from torch.distributed.algorithms.join import Join
    from torch.nn.parallel import DistributedDataParallel
    from paceline import UsageError
    from paceline.torch import DistributedOptimizer

    torch.distributed.init_process_group("gloo")
    rank, device = torch.distributed.get_rank(), torch.device(sys.argv[1])

    def build():
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(device)
        return model, torch.optim.SGD(model.parameters(), 0.25)

    calls, all_reduce = [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda *a, **k: calls.append(a) or all_reduce(*a, **k)

    def hooked(wrapper, hook=allreduce_hook):
        wrapper.register_comm_hook(None, hook)
        return wrapper

    def train(wrapper, optimizer):
        torch.manual_seed(10 + rank)
        for _ in range(3):
            optimizer.zero_grad()
            for context in (wrapper.no_sync(), contextlib.nullcontext()):
                with context:
                    wrapper(torch.randn(5, 4).to(device)).square().mean().backward()
            optimizer.step()
        return [parameter.detach().clone() for parameter in wrapper.parameters()]

    model, own = build()
    expected = train(hooked(DistributedDataParallel(model)), own)

    cases = [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}]
    for update, first, options in [
        *itertools.product(("workers", "servers"), ("wrapper", "optimizer"), cases),
        ("workers", "wrapper", {"static_graph": True}),
    ]:
        (model, own), keys = build(), []
        calls.clear()
        if first == "wrapper":
            wrapper = hooked(DistributedDataParallel(model, **options))
        given = wrapper if first == "wrapper" else model
        optimizer = DistributedOptimizer(own, given, update=update)
        if first == "optimizer":
            wrapper = hooked(DistributedDataParallel(model, **options))
        store, exchange = optimizer.store, optimizer.store.exchange
        store.exchange = lambda bucket: keys.extend(c.key for c in bucket) or exchange(bucket)
        torch.testing.assert_close(train(wrapper, optimizer), expected, rtol=0, atol=0)
        assert not calls and len(keys) == 3 * len(expected), (calls, keys)
        del store.exchange
        optimizer.close()
        if not options:
            train(wrapper, own)
            assert calls, "DDP exchanges again"

    # One wrapper's no_sync() leaves another's gradients to be averaged.
    parts = nn.ModuleList(nn.Linear(1, 1) for _ in range(2)).to(device)
    DistributedOptimizer(torch.optim.SGD(parts.parameters()), parts)
    synced, unsynced = map(DistributedDataParallel, parts)
    with unsynced.no_sync():
        (synced(ones := torch.ones(1, device=device)) * rank + unsynced(ones)).backward()
    assert parts[0].bias.grad == 0.5

    model, own = build()
    optimizer, wrapper = DistributedOptimizer(own, model), DistributedDataParallel(model)
    if sys.argv[2] == "compiled":
        compiled = torch.compile(wrapper, backend="aot_eager")
        torch.testing.assert_close(train(compiled, optimizer), expected)
    with pytest.raises(UsageError, match="Join lets workers"), Join([wrapper]):
        train(wrapper, optimizer)

    model, own = build()
    optimizer = DistributedOptimizer(torch.optim.SGD(model[0].parameters()), model[0])
    with pytest.raises(UsageError, match="whose '1.weight' is no parameter of its model"):
        train(DistributedDataParallel(model), optimizer)

    def add_noise(state, bucket):
        bucket.buffer().add_(torch.randn_like(bucket.buffer()))
        return allreduce_hook(state, bucket)

    model, own = build()
    with pytest.raises(UsageError, match="hook 'add_noise' does would be left out"):
        train(hooked(DistributedDataParallel(model), add_noise), DistributedOptimizer(own, model))
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("form", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_beside_ddp_each_gradient_travels_once_and_gives_the_bits_of_ddp(
    launch: Launcher, device: str, form: str
) -> None:
    job = launch(BESIDE, device, form)
    assert "DDP's communication hook is not called" in job.output


@pytest.mark.slow
def test_a_hosts_collectives_keep_their_order_if_its_workers_reach_models_in_another(
    launch: Launcher,
) -> None:
    launch("""
        import torch, torch.distributed as dist
        from paceline.torch import DistributedOptimizer, _host_group
        from paceline.torch._average import bucket

        dist.init_process_group("gloo")
        host = _host_group.HostGroup(2, dist.new_group())  # as NCCL's would be
        bucket.find_host_group = lambda *_: host
        models = [torch.nn.Linear(4, 1, bias=False) for _ in range(2)]
        optimizers = [DistributedOptimizer(torch.optim.SGD(m.parameters()), m) for m in models]
        terms = list(zip(models, (1.0, 8.0)))[:: -1 if dist.get_rank() else 1]
        for _ in range(3):
            sum(model(torch.full((4,), value)) for model, value in terms).backward()
            assert all((model.weight.grad == value).all() for model, value in terms)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        dist.destroy_process_group()
    """)


@pytest.mark.slow
def test_trainer_accelerate_and_lightning_end_with_the_weights_of_their_ddp(
    launch: Launcher,
) -> None:
    python = peer_python("frameworks")
    if not python.exists():
        pytest.skip("it needs scripts/peers.sh frameworks")
    job = launch(ROOT / "tests/python/frameworks_worker.py", python=[python])
    assert job.output.count("equal with_") == 8
    # Those of the first optimizer, which stays open.
    assert job.summary["steps"] == 4


def test_a_worker_never_trains_alone_beside_other_ranks(monkeypatch: pytest.MonkeyPatch) -> None:
    def wrap() -> DistributedOptimizer:
        model = torch.nn.Linear(2, 2)
        return DistributedOptimizer(torch.optim.SGD(model.parameters()), model, store=store)

    with kvstore.create("local") as store:
        made_before_the_group = wrap()
        made_before_the_group.step()
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        for action in (wrap, made_before_the_group.step):
            with pytest.raises(UsageError, match="has 2 ranks, but the store"):
                action()
