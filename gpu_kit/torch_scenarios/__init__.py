"""Checks `paceline.torch` against plain PyTorch, with two workers on one device, and measures it.

python -m gpu_kit.torch_scenarios --device cuda [--only WORDS]
python -m gpu_kit.torch_scenarios.ddp --device cuda
python -m gpu_kit.torch_scenarios.overhead --device cuda
"""
