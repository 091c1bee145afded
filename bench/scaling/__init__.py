"""Scaling efficiency with paced devices, on test hosts."""
