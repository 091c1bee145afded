"""Replicas stay equal or are found out, and the model file has them as they are."""

import pytest
import torch
from safetensors.torch import load_file

from conftest import Launcher

PRELUDE = """
    import sys
    import pytest
    import torch
    from torch import nn
    import paceline.torch

    store = paceline.kvstore.create()
    device = torch.device(sys.argv[1])
    torch.manual_seed(store.rank)

    def build(frozen=False, **options):
        model = nn.Sequential(nn.Linear(6, 40), nn.Linear(40, 3)).to(device)
        model[0].requires_grad_(not frozen)
        model.ids = nn.Parameter(torch.tensor([2**60, 1], device=device), requires_grad=False)
        own = torch.optim.SGD(model[:2].parameters(), lr=0.001)
        return model, paceline.torch.DistributedOptimizer(own, model, **options)

    def train(model, optimizer, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(8, 6, device=device)).square().mean().backward()
            optimizer.step()
"""


def test_drift_is_mended_if_it_is_rounding_and_otherwise_ends_the_job(
    launch: Launcher, device: str
) -> None:
    script = """
    def agree(model):
        own = nn.utils.parameters_to_vector(model[:2].parameters()).detach().double().cpu()
        highest = own.clone()
        store.all_reduce("agreement", highest, "max").wait()
        equal = torch.tensor([int(torch.equal(own, highest))])
        store.all_reduce("verdict", equal, "min").wait()
        return bool(equal)

    model, optimizer = build()
    train(model, optimizer, 3)
    if store.rank == 1:
        weight = model[0].weight.data
        weight.copy_(weight.nextafter(weight + 1))
    train(model, optimizer, 7)
    assert not agree(model)
    train(model, optimizer, 1)
    assert agree(model)
    optimizer.close()

    def swap(weight):
        weight[[0, 1]] = weight[[1, 0]]

    for name, options, drift in [
        ("0.weight' and 1 more", {}, lambda m: m[0].load_state_dict(nn.Linear(6, 40).state_dict())),
        ("0.weight", {}, lambda m: swap(m[0].weight.data)),
        ("1.weight", {}, lambda m: m[1].weight.data[0, :1].add_(0.01)),
        ("1.bias", {}, lambda m: m[1].bias.data[:1].fill_(torch.nan)),
        ("ids", {}, lambda m: m.ids.data[:1].add_(1)),
        ("ids", {"update": "servers"}, lambda m: m.ids.data[:1].add_(1)),
        ("0.bias", {"update": "servers", "frozen": True}, lambda m: m[0].bias.add_(1)),
    ]:
        model, optimizer = build(**options)
        if store.rank == 0:
            drift(model)
        with pytest.raises(paceline.Error, match=f"differ .* in 'model[0-9].{name}.* step 1"):
            for _ in range(2):
                optimizer.step()

    # Worker 0 prunes a layer after training, in a way that leaves no mark.
    model, optimizer = build()
    train(model, optimizer, 3)
    if store.rank == 0:
        model[0].weight.data *= model[0].weight.abs() > 0.1
    optimizer.close()

    model, optimizer = build()
    model.append(nn.Linear(3, 3).to(device))
    with pytest.raises(paceline.UsageError, match="has gained '2.weight'"):
        torch.optim.SGD(model[2].parameters()).step()
    torch.optim.SGD(nn.Linear(3, 3).parameters()).step()
    optimizer.close()

    model, optimizer = build()
    train(model, optimizer, 14)
    model[1].bias.data.add_(store.rank)
    train(model, optimizer, 1)
    print("all was as it should be")
    store.barrier()
    """
    job = launch(PRELUDE + script, device, check=False)
    assert job.output.count("all was as it should be") == 2, job.output
    assert "in 'model8.0.weight' at the end, and the model file has" in job.output
    assert job.status != 0
    assert "in 'model10.1.bias' at the end of training" in job.summary["error"]


@pytest.mark.parametrize("when", ["after", pytest.param("during", marks=pytest.mark.slow)])
def test_one_workers_write_to_a_last_row_fails_the_job_only_during_training(
    launch: Launcher, device: str, when: str
) -> None:
    script = """
    model = nn.Linear(6, 100).to(device)
    optimizer = paceline.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    train(model, optimizer, 3)
    if store.rank == 0:
        (model.weight.data if sys.argv[2] == "after" else model.weight.detach())[-1] = 7
    if sys.argv[2] == "during":
        train(model, optimizer, 1)
    """
    job = launch(PRELUDE + script, device, when, check=when == "after")
    if when == "after":
        assert load_file(job.run / "model.safetensors")["weight"][-1].tolist() == [7] * 6
    else:
        assert "in 'weight' at the end of training" in job.summary["error"]


def test_the_model_file_is_the_final_state_dict_and_frozen_tensors_stay_off_the_servers(
    launch: Launcher, device: str
) -> None:
    script = """
    import torch.ao.quantization as quantization
    from gpu_kit.torch_scenarios.tensor_scenarios import odd_tensors

    models = {}
    for prefix, update in (("", "workers"), ("model1.", "servers")):
        model = nn.Sequential(quantization.QuantStub(), nn.Linear(6, 6), nn.Linear(6, 6))
        model.qconfig = quantization.get_default_qat_qconfig("fbgemm")  # its buffers start empty
        quantization.prepare_qat(model.to(device), inplace=True)
        model[2].weight = model[1].weight
        model.base = nn.Parameter(torch.randn(1_000_000, device=device), requires_grad=False)
        model[2].bias.requires_grad_(False)
        for name, tensor in odd_tensors(device).items():
            model.register_buffer(name + "_", tensor)
        model.register_buffer("best_so_far", torch.tensor(torch.nan, device=device))
        model.register_buffer("transient", torch.ones(1), persistent=False)
        model.register_buffer("graph", torch.eye(3).to_sparse())
        own = torch.optim.Adam(model.parameters())
        optimizer = paceline.torch.DistributedOptimizer(own, model, update=update)
        train(model, optimizer, 2)
        before = model[2].bias.requires_grad_(True).detach().clone()
        train(model, optimizer, 2)
        assert not torch.equal(model[2].bias, before)
        model.register_buffer("added", torch.arange(3))
        models[prefix] = model
    state = {
        prefix + name: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        for prefix, model in models.items()
        for name, tensor in model.state_dict().items()
        if not tensor.is_sparse
    }
    torch.save(state, f"worker{store.rank}.pt")
    """
    job = launch(PRELUDE + script, device)
    saved = load_file(job.run / "model.safetensors")
    assert saved["model1.1.weight_fake_quant.scale"].shape == (6,)
    for rank in range(2):
        state = torch.load(launch.folder / f"worker{rank}.pt", weights_only=True)
        assert saved.keys() == state.keys()
        for name, tensor in state.items():
            assert (saved[name].dtype, saved[name].shape) == (tensor.dtype, tensor.shape), name
            bits = [each.flatten().view(torch.uint8) for each in (saved[name], tensor)]
            assert torch.equal(*bits), name
    assert "model.safetensors lacks 'graph'" in job.output
    assert sum(shard["bytes"] for shard in job.summary["shards"]) < 10_000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (
            """
    model = nn.Linear(3 - store.rank, 2 + store.rank, bias=False, device=device)
    paceline.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    """,
            "worker 1 has 'weight' of torch.float32 and shape (3, 2) where worker 0 has 'weight'",
        ),
        (
            """
    model, optimizer = build()
    model[1].bias.sum().mul(1e6 if store.rank else 1).backward()
    """,
            "worker 1's gradient for key '1.bias'",
        ),
        (
            """
    model = nn.BatchNorm1d(2, device=device)
    paceline.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
    model(torch.full((2, 2), torch.nan, device=device))
    """,
            "tensor 'running_mean' holds a NaN",
        ),
        (
            """
    model = nn.Linear(2, 2, device=device)
    model.weight.requires_grad_(False).fill_(-torch.inf)  # as a mask
    paceline.torch.DistributedOptimizer(torch.optim.SGD([model.bias]), model)
    model.bias.data[0] = torch.inf
    """,
            "tensor 'bias' holds a NaN or an infinity",
        ),
    ],
    ids=[
        "unlike models",
        "a wire type that overflows with no scaler",
        "statistics of NaN",
        "an infinite trained weight",
    ],
)
def test_the_job_ends_with_the_name_of_the_parameter(
    launch: Launcher, device: str, script: str, cause: str
) -> None:
    job = launch(PRELUDE + script, device, flags=["--wire-dtype", "float16"], check=False)
    assert job.status != 0
    assert cause in job.summary["error"]
