"""Sizes, places and types of parameters. The arithmetic is chosen so that every bit must agree."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from gpu_kit.torch_scenarios.pieces import weights
from gpu_kit.torch_scenarios.runs import Run, WorkerRun
from gpu_kit.torch_scenarios.scenario import scenario

_RATE = 0.25  # a power of two rounds alike with and without a fused multiply-add
_STEPS = 3

Model = Sequence[tuple[int, torch.dtype]]  # the size and the type of each parameter

_FLOAT32: Model = [(size, torch.float32) for size in (1, 7, 1000)]
_SIXTEEN_BITS: Model = [(1001, torch.bfloat16), (3, torch.bfloat16), (1001, torch.float16)]
# Multiples of 512 bytes, which PyTorch's allocator for GPUs places without gaps.
_ADJOINING: Model = [(128 * (1 + number % 3), torch.float32) for number in range(24)]


def _large(run: Run) -> Model:
    """On a GPU the store copies these in several pieces, the last of an odd size."""
    size = 9_000_001 if run.device.type == "cuda" else 300_001
    return [(size, torch.float32), (size, torch.bfloat16)]


def _build(run: Run, parameters: Model) -> nn.Module:
    model = nn.ParameterList(torch.randn(size).to(dtype) for size, dtype in parameters)
    model.register_buffer("drawn", torch.randn(9))  # must not be rounded on any wire
    return model.to(run.device)


def _loss(run: Run, model: nn.Module, step: int, rank: int) -> torch.Tensor:
    terms = [
        (each.float() - run.batch(rank, 100 * step + number, len(each))).square().sum()
        for number, each in enumerate(model.parameters())
    ]
    return torch.stack(terms).sum()


def _trained(run: Run, parameters: Model) -> Any:
    model = _build(run, parameters)
    optimizer = run.wrap(torch.optim.SGD(model.parameters(), _RATE), model)
    for step in range(_STEPS):
        optimizer.zero_grad()
        run.backward(partial(_loss, run, model, step))
        optimizer.step()
    return weights(model)


def _expected(run: Run, parameters: Model, wire: torch.dtype = torch.float32) -> Any:
    """Gradients are summed in float32, and the servers keep float32 weights."""
    model = _build(run, parameters)
    trained = list(model.parameters())
    on_workers = run.mode == "workers"
    updated = trained if on_workers else [each.detach().float().clone() for each in trained]
    optimizer = torch.optim.SGD(updated, _RATE)
    for step in range(_STEPS):
        by_rank = [torch.autograd.grad(_loss(run, model, step, r), trained) for r in run.ranks]
        for each, *gradients in zip(updated, *by_rank, strict=True):
            mean = torch.stack(gradients).to(wire).float().sum(0) / run.workers
            each.grad = mean.to(wire).to(each.dtype) if on_workers else mean
        optimizer.step()
        if not on_workers:
            for parameter, each in zip(trained, updated, strict=True):
                parameter.detach().copy_(each.to(wire))
    return weights(model)


@scenario("workers", reference=partial(_expected, parameters=_FLOAT32), tolerance=0)
def the_update_runs_on_the_workers(run: Run) -> Any:
    return _trained(run, _FLOAT32)


@scenario(
    "servers", "overlap_forward", reference=partial(_expected, parameters=_FLOAT32), tolerance=0
)
def the_update_runs_on_the_servers(run: Run) -> Any:
    return _trained(run, _FLOAT32)


@scenario("local_gradients", reference=partial(_expected, parameters=_FLOAT32), tolerance=0)
def the_update_runs_on_the_servers_with_local_gradients(run: Run) -> Any:
    return _trained(run, _FLOAT32)


@scenario(reference=partial(_expected, parameters=_SIXTEEN_BITS), tolerance=0)
def bfloat16_and_float16_parameters_are_rounded_once(run: Run) -> Any:
    return _trained(run, _SIXTEEN_BITS)


@scenario("workers", "servers", reference=lambda run: _expected(run, _large(run)), tolerance=0)
def large_parameters(run: Run) -> Any:
    return _trained(run, _large(run))


@scenario(reference=partial(_expected, parameters=_ADJOINING), tolerance=0)
def small_adjoining_parameters(run: Run) -> Any:
    return _trained(run, _ADJOINING)


def _of_all_kinds(run: Run) -> Model:
    return [*_FLOAT32, *_SIXTEEN_BITS, *_large(run)]


@scenario(
    reference=lambda run: _expected(run, _of_all_kinds(run), wire=torch.bfloat16),
    tolerance=0,
    store="bfloat16 wire",
)
def a_bfloat16_wire_rounds_gradients_and_weights_but_no_buffers(run: Run) -> Any:
    return _trained(run, _of_all_kinds(run))


_PIECES, _PIECE_SIZE = 64, 2**16  # 16 MiB, which PyTorch takes from CUDA 2 MiB at a time


def _summed_pieces(run: Run) -> Any:
    return [
        torch.stack([run.batch(rank, number, _PIECE_SIZE) for rank in run.ranks]).sum(0)
        for number in range(_PIECES)
    ]


@scenario("workers", reference=_summed_pieces, tolerance=0, needs_gpu=True)
def a_bucket_of_adjoining_tensors_spans_separate_allocations(run: WorkerRun) -> Any:
    pieces = [torch.zeros(_PIECE_SIZE, device=run.device) for _ in range(_PIECES)]
    pieces.sort(key=torch.Tensor.data_ptr)
    keys = [f"piece {number}" for number in range(_PIECES)]
    run.store.init(keys, pieces)
    for number, piece in enumerate(pieces):
        piece.copy_(run.batch(run.store.rank, number, _PIECE_SIZE))
    run.store.pushpull(keys, pieces)

    allocations = {segment["address"] for segment in torch.cuda.memory_snapshot()}
    borders = sum(
        first.data_ptr() + first.nbytes == second.data_ptr() and second.data_ptr() in allocations
        for first, second in itertools.pairwise(pieces)
    )
    run.notes.append(f"{borders} pairs adjoin across allocations")
    return pieces
