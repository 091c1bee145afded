"""Real training on CPUs, beside PyTorch."""
