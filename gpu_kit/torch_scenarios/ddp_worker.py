"""A worker that trains with plain DDP. Its arguments: the device, the back end, and the scenarios.

The reference is the same training over a process group of its own, which Paceline leaves alone.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from gpu_kit.torch_scenarios.device import open_device
from gpu_kit.torch_scenarios.job import send, sending_errors

STEPS = 6
ALONE = "one worker is observed"
HOST_GROUP = "a host's own group reduces, with one member"


@dataclass(frozen=True)
class Scenario:
    """Its buckets fill while the device is far behind the script."""

    views: bool = False
    side_stream: bool = False
    scaled: bool = False
    compiled: bool = False
    uneven: bool = False
    sync_batch_norm: bool = False


SCENARIOS = {
    "several buckets": Scenario(),
    "bucket views on a side stream": Scenario(views=True, side_stream=True),
    "autocast and GradScaler, with an overflow": Scenario(scaled=True),
    "Join": Scenario(uneven=True),
    "SyncBatchNorm": Scenario(sync_batch_norm=True),
    "torch.compile": Scenario(compiled=True),
}


def delay(device: torch.device) -> None:
    """Queues some milliseconds of work, so that a missing wait gives a wrong answer."""
    if device.type == "cuda":
        square = torch.ones(4096, 4096, device=device)
        torch.mm(square, square)


def train(scenario: Scenario, device: torch.device, group: dist.ProcessGroup | None) -> nn.Module:
    rank = dist.get_rank()
    torch.manual_seed(rank)
    norm = nn.SyncBatchNorm(600) if scenario.sync_batch_norm else nn.BatchNorm1d(600)
    layers = [nn.Linear(16, 600), norm, nn.Tanh(), nn.Linear(600, 600), nn.Tanh()]
    module = nn.Sequential(*layers, nn.Linear(600, 600), nn.Linear(600, 4)).to(device)
    for parameter in module.parameters():
        parameter.register_hook(lambda _: delay(device))
    wrapper = DistributedDataParallel(
        module, process_group=group, bucket_cap_mb=1, gradient_as_bucket_view=scenario.views
    )
    model: Callable[[torch.Tensor], torch.Tensor] = wrapper
    if scenario.compiled:
        model = torch.compile(wrapper, backend="inductor" if device.type == "cuda" else "aot_eager")
    optimizer = torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0, enabled=scenario.scaled)
    with Join([wrapper]) if scenario.uneven else nullcontext():
        for step in range(STEPS - 2 * rank * scenario.uneven):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16, enabled=scenario.scaled):
                loss = model(torch.randn(8, 16, device=device)).float().square().mean()
            overflows = scenario.scaled and (step, rank) == (2, 1)
            scaled: Any = scaler.scale(loss * (1e30 if overflows else 1))
            scaled.backward()
            scaler.step(optimizer)
            scaler.update()
    return module


def weights_after(
    scenario: Scenario, device: torch.device, group: dist.ProcessGroup | None
) -> torch.Tensor:
    cuda: Any = torch.cuda
    aside = scenario.side_stream and device.type == "cuda"
    with cuda.stream(cuda.Stream(device)) if aside else nullcontext():
        parameters = train(scenario, device, group).parameters()
        return torch.cat([parameter.detach().flatten() for parameter in parameters]).cpu()


def count_exchanges() -> list[None]:
    exchanges: list[None] = []
    mean: Any = sys.modules["paceline.torch._mean"].Mean
    start = mean.start
    mean.start = lambda *arguments, **keywords: exchanges.append(start(*arguments, **keywords))
    return exchanges


def compare(name: str, device: torch.device, exchanges: list[None]) -> str:
    """Returns what is wrong."""
    exchanges.clear()
    ours = weights_after(SCENARIOS[name], device, None)
    if not exchanges:
        return "no bucket went to the servers"
    theirs = weights_after(SCENARIOS[name], device, dist.new_group())
    if not torch.equal(ours, theirs):
        return f"the weights differ from plain DDP's by {float((ours - theirs).abs().max()):.3g}"
    return ""


def reduce_in_a_group(device: torch.device) -> str:
    from paceline import kvstore
    from paceline.torch._host_group import HostGroup, find_host_group
    from paceline.torch._mean import Mean

    store = kvstore.create()
    if find_host_group(store, device).group is not None:
        return "a lone worker was given a group"
    host = HostGroup(1, dist.new_group())
    for dtype in (torch.float32, torch.bfloat16):
        mean = Mean(store, {f"{dtype} {n}": n for n in (3, 1 << 20)}, dtype, device, host)
        values, out = mean.allocate(), mean.allocate()
        for number in (1, 2, 3):
            delay(device)
            mean.start(values.fill_(number), out, factor=2)
            mean.wait()
            if not bool((out == 2 * number).all()):
                return f"a mean in {dtype} is not {2 * number} throughout"
    return ""


def main(device_kind: str, backend: str, *names: str) -> None:
    device = open_device(device_kind)
    dist.init_process_group(backend)
    torch.optim.SGD([torch.zeros(1)])  # has the package loaded
    exchanges = count_exchanges()
    send("started")
    for name in names:
        with sending_errors(f"in '{name}'"):
            if name == ALONE:
                weights = weights_after(Scenario(), device, None)
                problem = "" if weights.isfinite().all() and not exchanges else "it did not train"
            elif name == HOST_GROUP:
                problem = reduce_in_a_group(device)
            else:
                problem = compare(name, device, exchanges)
        send(name, problem=problem)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
