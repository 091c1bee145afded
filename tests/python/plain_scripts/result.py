"""How the scripts here, which know nothing of Paceline, tell what they ended with."""

import atexit
import hashlib
import json
import os
import time

import torch
import torch.distributed as dist

# PyTorch aborts if a thread of Gloo's frees its last tensor while Python shuts down.
atexit.register(time.sleep, 0.5)


def digest(tensors):
    total = hashlib.sha256()
    for tensor in tensors:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        total.update(whole.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    return total.hexdigest()[:16]


def collectives():
    """So far, in the default process group."""
    return dist.group.WORLD._get_sequence_number_for_group()


def tell(name, **fields):
    line = json.dumps({"name": name, "rank": dist.get_rank(), **fields})
    os.write(1, f"\nRESULT {line}\n".encode())
