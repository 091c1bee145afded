"""The GPU kit: checks and measures Paceline on one card, beside PyTorch.

See docs/reference/gpu-kit.md.
"""
