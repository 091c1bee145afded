"""The setup: finds out what the host has, and writes that into the context for the other parts."""

import importlib
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpu_kit.context import CPU, GPU, SIMULATION, Context
from gpu_kit.programs import Program, as_object, cause_in, run_program
from gpu_kit.rows import FAILED, NOT_RUN, OK, Row


def describe_host() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    return f"{processor}, {cores} cores, {gib:.0f} GiB, Linux {platform.release()}"


def open_gpu() -> tuple[str, str]:
    """Paceline's description of the GPU, or else why it cannot open one."""
    words = ["paceline-selftest", "--gpus", 0, "--json", "--timeout", 60]
    selftest = Program([*words, "--only", "rounding", "--dtype", "float16"])
    selftest.finish()
    for line in selftest.lines:
        if "devices" in (heading := as_object(line) or {}):
            return heading["devices"][0], ""
    return "", cause_in(selftest.lines).removeprefix("error: ")


def driver_lists_gpus() -> bool:
    """Also puts the card's clocks and its other users into the log."""
    return shutil.which("nvidia-smi") is not None and Program(["nvidia-smi"]).finish() == 0


def import_problem(module: str) -> str:
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"{sys.executable} cannot import {module}: {error}"
    return ""


def describe_torch() -> tuple[str, bool]:
    """And whether it can use a GPU."""
    import torch

    text = f"{torch.__version__} on Python {platform.python_version()}"
    if not torch.cuda.is_available():
        return text, False
    return f"{text}, cuDNN {torch.backends.cudnn.version()}", True


def choose_device(context: Context, card: str) -> str:
    """A GPU that should work and does not is a failure, and no reason to move to the CPU."""
    if context.rehearse:
        return CPU
    if "Simulated" in card:
        return SIMULATION
    return GPU if driver_lists_gpus() or card or os.environ.get("PACELINE_CUDA_MODULE") else CPU


def rows(context: Context) -> Iterator[Row]:
    version = run_program(["paceline", "--version"]).lines[-1]
    yield Row("host", OK, f"{describe_host()}; {version}")

    card, refusal = ("", "this is a rehearsal") if context.rehearse else open_gpu()
    device = choose_device(context, card)
    generation = re.search(r"\bsm_(\d+)", card)
    has_bfloat16 = generation is None or int(generation[1]) >= 80
    context = replace(context, device=device, has_bfloat16=has_bfloat16)
    # Already now, in case PyTorch crashes or hangs.
    context.save(Path(sys.argv[1]))

    torch_problem = import_problem("torch")
    torch_text, torch_has_gpu = (torch_problem, False) if torch_problem else describe_torch()
    if torch_has_gpu and device == CPU and not context.rehearse:
        device = GPU
    problem = torch_problem or import_problem("numpy") or import_problem("paceline.torch")
    replace(context, device=device, package_problem=problem).save(Path(sys.argv[1]))

    if card:
        yield Row("device", OK, card, device)
    else:
        yield Row("GPU", FAILED if device == GPU else NOT_RUN, refusal, "-")
    if torch_problem:
        yield Row("PyTorch", FAILED, torch_problem)
    elif device == GPU and not torch_has_gpu:
        yield Row("PyTorch", FAILED, f"{torch_text} finds no GPU. Use a build for CUDA.")
    else:
        yield Row("PyTorch", OK, torch_text, GPU if device == GPU else CPU)
