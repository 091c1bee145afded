"""Checkpoints, and workers that are slow, lost or replaced."""
