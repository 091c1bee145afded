"""Embedding tables whose rows live only on the servers. paceline.torch.embedding is their face."""
