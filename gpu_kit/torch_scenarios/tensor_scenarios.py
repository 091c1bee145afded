"""Tensors of every type and layout, which all workers must have exactly as worker 0 does."""

from typing import Any

import torch
from torch import nn

from gpu_kit.torch_scenarios.pieces import perceptron, sgd
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario


def _own_rank(run: Run) -> int:
    return run.store.rank if isinstance(run, WorkerRun) else 0


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As bytes, which no tolerance blurs."""
    copied = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return copied.flatten().view(torch.uint8)


def misaligned(values: torch.Tensor) -> torch.Tensor:
    """As weights are that were mapped from a file. A GPU's can only be off by whole elements."""
    if not values.is_cpu:
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    memory = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1)
    return memory.view(values.shape).copy_(values)


def odd_tensors(device: torch.device) -> dict[str, torch.Tensor]:
    """Random ones, that float32 or a plain copy of memory would spoil."""

    def drawn(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype).to(device)

    with torch.inference_mode():
        inferred = drawn(3)
    return {
        "int64": torch.randint(2**62, (3,)).to(device),
        "int32": torch.randint(2**31, (5,), dtype=torch.int32).to(device),
        "uint8": torch.randint(256, (7,), dtype=torch.uint8).to(device),
        "flags": drawn(9) > 0,
        "float64": drawn(dtype=torch.float64),
        "float16": drawn(3, dtype=torch.float16),
        "float8": drawn(3).to(torch.float8_e4m3fn),
        "empty": drawn(0, 3),
        "infinite": drawn(4) / 0,
        "misaligned": misaligned(drawn(2, 3)),
        "transposed": drawn(2, 3).T,
        "sliced": drawn(4, 6)[1:, ::2],
        "expanded": drawn(3).expand(2, 3),
        "conjugated": drawn(3, dtype=torch.complex64).conj(),
        "negated": drawn(1, dtype=torch.complex64).conj().imag,
        "inferred": inferred,
    }


@scenario("workers", "servers")
def frozen_parameters_and_buffers_of_any_type_and_layout_are_worker_0s(run: Run) -> Any:
    model = perceptron(run.device)
    frozen, kept, transient = (odd_tensors(run.device) for _ in range(3))
    del frozen["inferred"]
    for name, tensor in frozen.items():
        model.register_parameter(f"frozen_{name}", nn.Parameter(tensor, requires_grad=False))
    for name in kept:
        model.register_buffer(f"kept_{name}", kept[name])
        model.register_buffer(f"transient_{name}", transient[name], persistent=False)
    optimizer = run.wrap(sgd(model.parameters()), model)
    tensors = [*frozen.values(), *kept.values(), *transient.values()]
    first = [_bits(tensor) for tensor in tensors]
    for _ in range(2):
        transient["int64"].add_(_own_rank(run) + 1)
        optimizer.step()
    return first, [_bits(tensor) for tensor in tensors]


@scenario()
def views_of_any_alignment_stride_or_lazy_sign_are_trained(run: Run) -> Any:
    model: Any = nn.Sequential(perceptron(run.device), nn.Linear(3, 1).to(run.device))
    first, _, second = model[0]
    first.weight.data = misaligned(first.weight.data)
    first.bias.data = torch.randn(16).to(run.device)[::2]
    second.weight.data = torch.randn(8, 3).to(run.device).T
    model[1].bias = nn.Parameter(odd_tensors(run.device)["negated"])
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.05, foreach=False), model)
    for step in range(3):
        optimizer.zero_grad()
        run.backward(run.losses(model, step))
        optimizer.step()
    return [parameter.detach().clone() for parameter in model.parameters()]


@scenario("workers", "servers")
def buffers_change_their_size_and_type_between_steps(run: Run) -> Any:
    model = perceptron(run.device)
    rank = _own_rank(run)
    seen: list[dict[str, torch.Tensor]] = []

    def filled(size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((size,), 10 * len(seen) + rank, dtype=dtype, device=run.device)

    model.register_buffer("scale", filled(rank))  # as when worker 0 alone has loaded a checkpoint
    model.register_buffer("late", None)
    model.register_buffer("table", filled(100_000))
    model.register_buffer("cache", filled(3 + rank), persistent=False)
    optimizer = run.wrap(sgd(model.parameters()), model)
    for change in (
        lambda: model[0].register_buffer("lazy", filled(2)),
        lambda: model.scale.resize_(4).copy_(filled(4)),
        lambda: setattr(model, "late", filled(2, torch.int16)),
        lambda: setattr(model, "scale", filled(5 - rank, torch.float64)),
        lambda: model.table.add_(rank),
        lambda: model.table.data.add_(rank + 1),
    ):
        change()
        optimizer.step()
        seen.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    assert model.cache.tolist() == [rank] * (3 + rank), "a cache of another size is left alone"
    return seen


@scenario("workers")
def a_model_is_converted_in_the_middle_of_training(run: Run) -> Any:
    model = perceptron(run.device).bfloat16()
    model.register_forward_pre_hook(lambda module, inputs: inputs[0].to(module[0].weight.dtype))
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0), model)
    run.train(model, optimizer, range(2))
    optimizer.param_groups[0]["lr"] = 0.1
    return run.train(model.float(), optimizer, range(2))


@scenario("workers")
def one_layer_grows_in_the_middle_of_training(run: Run) -> Any:
    model = perceptron(run.device)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    run.train(model, optimizer, range(2))
    for parameter in model[2].parameters():
        parameter.data = torch.cat([parameter.data, parameter.data])
    return run.train(model, optimizer, range(2))


@scenario()
def buffers_keep_what_the_update_does_to_them(run: Run) -> Any:
    model = perceptron(run.device)
    model.register_buffer("view", model[0].weight.detach().T)
    model.register_buffer("average", torch.zeros(3, device=run.device))

    def follow(*_: object) -> None:
        model.average.lerp_(model[2].bias.detach(), 0.5)

    optimizer = run.wrap(sgd(model.parameters()), model)
    optimizer.register_step_post_hook(follow)
    return run.train(model, optimizer, range(3))
