"""DistributedOptimizer in real jobs."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from conftest import ROOT, Launcher


@pytest.mark.slow
def test_losses_follow_those_of_ddp(launch: Launcher) -> None:
    result = launch.folder / "losses.json"
    launch(ROOT / "tests/parity/ddp_worker.py", result, 4, "quick")
    networks = json.loads(result.read_text())
    assert set(networks) == {"resnet", "transformer"}
    for losses in networks.values():
        assert losses["ddp32"][0] != pytest.approx(losses["ddp32"][-1], rel=0.01)
        assert losses["workers"] == pytest.approx(losses["ddp32"], rel=1e-6)
        assert losses["servers"] == pytest.approx(losses["ddp32"], rel=1e-3)


@pytest.mark.slow
def test_servers_give_the_bits_of_pytorchs_optimizers(launch: Launcher, device: str) -> None:
    script = """
        import sys
        import torch
        from torch.optim import SGD, Adam, AdamW
        from paceline.torch import DistributedOptimizer

        def train(kind, options, later=(), *, on_servers):
            torch.manual_seed(0)
            model = torch.nn.ParameterList([torch.randn(size) for size in (3, 1003)])
            model.to(sys.argv[1] if on_servers else "cpu")
            optimizer = kind(model.parameters(), lr=0.03, **options)
            if on_servers:
                optimizer = DistributedOptimizer(optimizer, model, update="servers")
            for step in range(12):
                if step == 6:
                    optimizer.param_groups[0].update(later)
                optimizer.zero_grad()
                sum((p * torch.randn(p.shape).to(p.device)).sum() for p in model).backward()
                optimizer.step()
            if on_servers:
                optimizer.synchronize()
            return torch.cat([p.detach() for p in model]).cpu()

        if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
            print("another arithmetic")
            raise SystemExit
        # The float32 square root of some builds is often one bit off.
        torch.Tensor.sqrt = lambda x: torch.sqrt(x.double()).float()
        for case in [
            (SGD, {"weight_decay": 0.1}),
            (SGD, {"momentum": 0.9, "weight_decay": 0.1}),
            (SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True, "maximize": True}),
            (Adam, {"weight_decay": 0.1}),
            (Adam, {"betas": (0.3, 0.95), "eps": 1e-3}),
            (AdamW, {"weight_decay": 0.1}),
            (SGD, {"momentum": 0.9}, {"nesterov": True}),
            (SGD, {"momentum": 0.9, "nesterov": True}, {"nesterov": False}),
            (Adam, {"weight_decay": 0.1}, {"decoupled_weight_decay": torch.__version__ >= "2.7"}),
        ]:
            served, alone = train(*case, on_servers=True), train(*case, on_servers=False)
            assert torch.equal(served, alone), case
            print("compared", case)
        """
    job = launch(script, device, workers=1)
    if "another arithmetic" in job.output:
        pytest.skip("PyTorch uses neither AVX2 nor AVX-512 here")
    assert job.output.count("compared") == 9


REPORTED = """
    import os
    import sys
    import numpy as np
    import pytest
    import torch
    from torch import nn
    from torch.utils.data import DataLoader
    import paceline.torch

    torch.set_num_threads(1)
    torch.manual_seed(int(os.environ["RANK"]))
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4))
    model.append(nn.Linear(4, 4))
    model[4].weight = model[3].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("drawn", torch.rand(3))
    model.to(sys.argv[2], memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    optimizer = paceline.torch.DistributedOptimizer(optimizer, model, store=sys.argv[1])
    rank = optimizer.store.rank
    data = torch.randn(40, 2, 3, 3, generator=torch.Generator().manual_seed(rank))
    data = data.to(sys.argv[2])
    for epoch in range(2):
        model.train()
        # Through a loader, and then by hand.
        for images in DataLoader(data, batch_size=4) if epoch == 0 else data.split(4):
            optimizer.zero_grad()
            loss = model(images).square().mean()
            loss.backward()
            if rank == 0:
                optimizer.record(loss=loss, rank=rank)
            optimizer.step()
            if rank == 1:
                optimizer.record(loss=loss, rank=rank)
        model.eval()
        with torch.no_grad():
            for images in DataLoader(data, batch_size=20):
                model(images)
        optimizer.end_epoch(10 + 20 * rank, accuracy=rank)
    if optimizer.store.is_async:
        optimizer.store.barrier()
        optimizer.synchronize()
    np.savez(f"worker{rank}", **{name: x.cpu() for name, x in model.state_dict().items()})
    if optimizer.store.is_async:
        with pytest.raises(paceline.UsageError, match="async mode has no mean"):
            paceline.torch.DistributedOptimizer(optimizer.optimizer, model, update="workers")
        optimizer.load_state_dict(optimizer.state_dict())
        with pytest.raises(paceline.UsageError, match="would undo other workers' updates"):
            optimizer.step()
"""


@pytest.mark.parametrize("kind", ["dist_sync", pytest.param("dist_async", marks=pytest.mark.slow)])
def test_a_job_gets_its_summary_and_its_model_file(
    launch: Launcher, kind: str, device: str
) -> None:
    job = launch(REPORTED, kind, device)
    summary, sync = job.summary, kind == "dist_sync"
    assert (summary["steps"], summary["samples"]) == (20 if sync else 40, 160)
    assert (summary["val_accuracy"], summary["val_samples"]) == (0.75, 40)
    assert summary["samples_per_sec"] > 0
    assert summary["bottleneck"]
    assert (job.run / "report.html").exists()
    events = map(json.loads, (job.run / "metrics.jsonl").read_text().splitlines())
    first, second = (event for event in events if event["event"] == "epoch")
    assert first["rank"] == second["rank"] == 0.5
    assert second["loss"] < first["loss"] / (2 if sync else 1)

    saved = load_file(job.run / "model.safetensors")
    states = [dict(np.load(launch.folder / f"worker{rank}.npz")) for rank in range(2)]
    assert saved["1.num_batches_tracked"] == 20
    for state in states:
        if not sync:  # each worker has its own statistics
            state.update({name: saved[name] for name in ("1.running_mean", "1.running_var")})
        np.testing.assert_equal(saved, state)


@pytest.mark.slow
def test_a_list_of_models_with_two_optimizers_is_validated_on_worker_0(
    launch: Launcher, device: str
) -> None:
    script = """
        import sys
        import pytest, torch
        from torch.utils.data import DataLoader
        import paceline.torch

        device = sys.argv[1]
        parts = torch.nn.ModuleList([torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)]).to(device)
        optimizers = [
            paceline.torch.DistributedOptimizer(torch.optim.SGD(part.parameters()), parts)
            for part in parts
        ]
        store, keys = optimizers[0].store, []
        exchange = store.exchange
        store.exchange = lambda calls: keys.extend(call.key for call in calls) or exchange(calls)
        for epoch in range(3):
            parts.train()
            for batch in DataLoader(torch.randn(8, 4, device=device), 4):
                parts.zero_grad()
                parts[1](parts[0](batch)).sum().backward()
                for optimizer in optimizers:
                    optimizer.step()
            if epoch == 2:  # a pass that no step follows, as the rest of an accumulation is
                parts[0](torch.randn(4, 4, device=device))
            parts.eval()
            if store.rank == 0:
                with torch.no_grad():
                    for batch in DataLoader(torch.randn(100, 4, device=device), 50):
                        parts[1](parts[0](batch))
        assert keys.count("0.weight") == keys.count("1.weight") == 6
        if store.rank == 0:
            optimizers[0].end_epoch(accuracy=0.75)
            optimizers[0].end_epoch(0, accuracy=torch.nan)
        else:
            with pytest.raises(paceline.UsageError, match="how many samples 'accuracy'"):
                optimizers[0].end_epoch(accuracy=0.5)
            optimizers[0].end_epoch()
            optimizers[0].end_epoch(30, accuracy=0.5)
        optimizers[0].end_epoch()
    """
    job = launch(script, device)
    summary = job.summary
    assert (summary["steps"], summary["samples"]) == (6, 48)
    assert (summary["val_accuracy"], summary["val_samples"]) == (0.5, 30)
    lines = map(json.loads, (job.run / "metrics.jsonl").read_text().splitlines())
    validations = [line for line in lines if line["event"] == "validation"]
    assert [(v["accuracy"], v["samples"]) for v in validations] == [(0.75, 100), (0.5, 30)]


@pytest.mark.slow
def test_workers_that_disagree_fail_the_job_with_the_reason(launch: Launcher, device: str) -> None:
    script = """
        import sys
        import torch
        import torch.utils.checkpoint
        import paceline.torch

        torch.set_default_device(sys.argv[1])

        def build(**options):
            model = torch.nn.Linear(2, 2)
            own = torch.optim.SGD(model.parameters(), lr=0.1)
            options["broadcast_buffers"] = False  # for which a refused worker would be awaited
            return model, paceline.torch.DistributedOptimizer(own, model, **options)

        def refuse(text, action):
            try:
                action()
            except paceline.Error as error:
                assert text in str(error), error
                print("refused:", text)

        store = paceline.kvstore.create(wire_dtype="float16")
        model, optimizer = build()
        scaler = torch.amp.GradScaler(sys.argv[1], init_scale=1e3)
        scaler.scale(model(torch.ones(2)).sum().mul(1e3 if store.rank else 1)).backward()
        assert model.weight.grad.isinf().all(), "too large for the wire, which a scaler mends"
        scaler.step(optimizer)

        model, optimizer = build()
        if store.rank == 0:
            model(torch.ones(2)).sum().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        refuse("another went to step() without a backward()", optimizer.step)

        model, optimizer = build(update="servers", local_gradients=True)
        model(torch.ones(2)).sum().mul(torch.nan if store.rank else 1).backward()
        refuse("worker 1 has a NaN", optimizer.step)

        model, optimizer = build()
        twice = torch.ones(2, requires_grad=True)
        for _ in range(2):
            twice = torch.utils.checkpoint.checkpoint(model, twice, use_reentrant=True)
        refuse("use_reentrant=False", twice.sum().backward)

        for options in ({}, {"update": "servers", "local_gradients": True}):
            model, optimizer = build(**options)
            model(torch.ones(2)).sum().backward()
            surplus = model(torch.ones(2)).sum().backward
            refuse("more backward passes", surplus if store.rank else optimizer.step)
            if options and store.rank:
                optimizer.step()  # for which worker 0 waits

        model, optimizer = build(update="servers")
        if store.rank == 0:
            torch.nn.init.zeros_(model.bias)
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        optimizer.synchronize()
    """
    job = launch(script, device, check=False)
    assert job.status != 0
    assert job.output.count("refused: another went") == 1, job.output
    for text in ("worker 1 has a NaN", "use_reentrant", "more backward passes"):
        assert job.output.count(f"refused: {text}") == 2, job.output
    assert "workers disagree on how to update key 'model6.bias'" in job.summary["error"]
