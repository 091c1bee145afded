"""Embedding tables: their speed beside DDP and TorchRec, and their size on the servers."""
