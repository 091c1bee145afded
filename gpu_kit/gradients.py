"""Stage 2: the gradients of one training step against PyTorch's, from the same weights and images.

Paceline's are the momentum in its checkpoint after one step without weight decay. The truth is
PyTorch in float64. How far rounding may lead from that is measured: it is the error of PyTorch
itself, in Paceline's type and on the same device.
"""

import copy
import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from gpu_kit.context import CPU, Context, attempt
from gpu_kit.networks import CLASSES, Bottleneck, build_network
from gpu_kit.programs import flag_words, log, read_summary, run_program
from gpu_kit.rows import FAILED, NOT_RUN, OK, Row
from gpu_kit.tensor_files import read_safetensors, write_idx, write_safetensors

MEAN = (124.0, 116.0, 104.0)
DEVIATION = (58.0, 57.0, 56.0)
WEIGHTS = Path("start.safetensors")
IMAGES = Path("x-images-idx4-ubyte")
LABELS = Path("x-labels-idx1-ubyte")

# A gradient of zeros has an error of 1, so a limit over this says nothing about a tensor.
LOOSE_LIMIT = 0.9
MOST_LOOSE_SHARE = 0.1
# Relative: about one rounding of bfloat16.
LEAST_LOSS_LIMIT = 5e-3
# Keeps float16's small gradients from vanishing, and is too low to overflow.
FLOAT16_SCALE = 256


@dataclass(frozen=True)
class Tolerance:
    """Rounding opens some ReLUs in one system alone, and that is most of each system's error."""

    factor: float  # of PyTorch's error
    # For where PyTorch was lucky: what a few such ReLUs, or a few roundings, can do.
    least: float

    def limit(self, peer_error: float) -> float:
        return max(self.factor * peer_error, self.least)


# In 16 bits so many ReLUs differ that chance evens out, and the two errors are nearly equal.
TOLERANCES = {
    "float32": Tolerance(factor=3, least=0.02),
    "float16": Tolerance(factor=2, least=0.02),
    "bfloat16": Tolerance(factor=2, least=0.05),
}


@dataclass(frozen=True)
class Case:
    network: str
    model: nn.Module
    images: torch.Tensor  # NHWC, 8-bit
    labels: torch.Tensor


@dataclass(frozen=True)
class Step:
    loss: float
    gradients: dict[str, torch.Tensor]


def make_case(context: Context, network: str) -> Case:
    torch.manual_seed(0)
    model = build_network(network, dropout=0)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.dim() > 1:
                nn.init.kaiming_uniform_(tensor)
            else:
                # Scales and shifts of exactly one and zero would hide a mix-up.
                tensor.add_(0.02 * torch.randn_like(tensor))
        # Small logits, so that their rounding does not dominate.
        *_, classifier, _ = model.parameters()
        classifier.mul_(0.25)
        # At full strength, the branches of an untrained ResNet multiply each rounding error.
        for module in model.modules():
            if isinstance(module, Bottleneck):
                module.bn3.weight.mul_(0.1)
    # Coarse patches under fine noise, so that images differ after pooling too.
    patches = nn.functional.interpolate(torch.rand(context.batch, 3, 5, 5), context.side)
    pixels = (191 * patches + 64 * torch.rand_like(patches)).to(torch.uint8)
    labels = torch.randint(256, (context.batch,))
    return Case(network, model, pixels.permute(0, 2, 3, 1).contiguous(), labels)


def pytorch_step(context: Context, case: Case, dtype: str) -> Step:
    device = context.torch_device
    stored = torch.float64 if dtype == "float64" else torch.float32
    # The layout of Paceline and of fast training. Float64 has no use for it.
    layout = torch.contiguous_format if dtype == "float64" else torch.channels_last
    model = copy.deepcopy(case.model).to(device, stored, memory_format=layout)  # type: ignore[call-overload]
    pixels = case.images.to(device).to(stored)
    inputs = (pixels - pixels.new_tensor(MEAN)) / pixels.new_tensor(DEVIATION)
    mixed = dtype.endswith("16")
    with torch.autocast(device, getattr(torch, dtype) if mixed else None, enabled=mixed):
        logits = model(inputs.permute(0, 3, 1, 2).contiguous(memory_format=layout))
    loss = nn.functional.cross_entropy(logits.to(stored), case.labels.to(device))
    scale = FLOAT16_SCALE if dtype == "float16" else 1
    (loss * scale).backward()
    return Step(loss.item(), {name: p.grad / scale for name, p in model.named_parameters()})


def paceline_step(context: Context, case: Case, dtype: str) -> Step:
    if context.full_size:
        torch.cuda.empty_cache()
    run = Path("run")
    shutil.rmtree(run, ignore_errors=True)
    flags = {
        "--network": case.network,
        "--init-from": WEIGHTS,
        "--data-train": IMAGES,
        "--num-classes": CLASSES,
        "--rgb-mean": ",".join(map(str, MEAN)),
        "--rgb-std": ",".join(map(str, DEVIATION)),
        "--augment": "none",
        "--dropout": 0,
        "--dtype": dtype,
        "--batch-size": context.batch,
        "--max-steps": 1,
        "--mom": 0.9,
        "--wd": 0,
        "--out": run,
    }
    if dtype == "float16":
        flags["--loss-scale"] = FLOAT16_SCALE
    run_program(["paceline-worker", *context.device_flags, *flag_words(flags)])
    state = read_safetensors(run / "checkpoints/step-00000001/optimizer.safetensors")
    gradients = {name: state[f"state0/{name}"] for name, _ in case.model.named_parameters()}
    return Step(read_summary(run)["train_loss"], gradients)


def relative_errors(step: Step, truth: Step) -> tuple[float, dict[str, float]]:
    """In the L2 norm: of all tensors as one, and of each. A NaN is infinitely wrong."""
    distances, sizes = {}, {}
    for name, true in truth.gradients.items():
        distance = (step.gradients[name].to(true.device) - true).norm().item()
        distances[name] = distance if math.isfinite(distance) else math.inf
        sizes[name] = true.norm().item()
    whole = math.hypot(*distances.values()) / math.hypot(*sizes.values())
    return whole, {name: distances[name] / sizes[name] for name in sizes}


def judge(name: str, dtype: str, ours: Step, peer: Step, truth: Step) -> Row:
    tolerance = TOLERANCES[dtype]
    whole, errors = relative_errors(ours, truth)
    peer_whole, peer_errors = relative_errors(peer, truth)
    limits = {key: tolerance.limit(error) for key, error in peer_errors.items()}
    log(f"\n{name}: relative error of each gradient\n Paceline   PyTorch     limit")
    for key, error in errors.items():
        log(f"{error:9.1e} {peer_errors[key]:9.1e} {limits[key]:9.1e}  {key}")

    # The last of the wrong tensors is where backward first went wrong.
    wrong = [key for key in errors if errors[key] > limits[key]]
    key = wrong[-1] if wrong else max(errors, key=lambda key: errors[key] / limits[key])
    count = f"{len(wrong)} of {len(errors)} tensors are wrong, the last" if wrong else "closest"
    whole_limit = tolerance.limit(peer_whole)
    detail = (
        f"error {whole:.1e} (PyTorch {peer_whole:.1e}, limit {whole_limit:.1e}); "
        f"{count} {key} {errors[key]:.1e} (limit {limits[key]:.1e}); "
        f"loss {ours.loss:.4f} for {truth.loss:.4f}"
    )
    loss_limit = max(tolerance.factor * abs(peer.loss - truth.loss), LEAST_LOSS_LIMIT * truth.loss)
    if loose := sum(limit > LOOSE_LIMIT for limit in limits.values()):
        detail = f"PyTorch's own error is too large to judge {loose} tensors by; {detail}"
    right = (
        not wrong
        and whole <= whole_limit < LOOSE_LIMIT
        and loose <= MOST_LOOSE_SHARE * len(limits)
        and abs(ours.loss - truth.loss) <= loss_limit
    )
    return Row(name, OK if right else FAILED, detail)


def compare(context: Context, case: Case, name: str, dtype: str, truth: Step) -> Iterator[Row]:
    ours = paceline_step(context, case, dtype)
    yield judge(name, dtype, ours, pytorch_step(context, case, dtype), truth)


def check_network(context: Context, network: str) -> Iterator[Row]:
    case = make_case(context, network)
    write_safetensors(WEIGHTS, case.model.state_dict())
    write_idx(IMAGES, case.images)
    write_idx(LABELS, case.labels)
    log(f"PyTorch computes {network} in float64.")
    truth = pytorch_step(context, case, "float64")
    for dtype in dict.fromkeys(["float32", context.dtype]):
        name = f"{network}, {dtype}, {context.batch} images of {context.side}x{context.side}"
        yield from attempt(name, compare(context, case, name, dtype, truth))


def rows(context: Context) -> Iterator[Row]:
    if context.full_size:
        # As in Paceline, products of float32 use TF32. Convolutions do so by default.
        torch.set_float32_matmul_precision("high")
    for network in context.networks:
        yield from attempt(network, check_network(context, network))
    if context.device == CPU:
        yield Row("16 bits", NOT_RUN, "the CPU device computes only in float32")
