"""Waits for the store without blaming it for a GPU's work."""

import torch

from paceline.kvstore import Ticket

_POLL_SECONDS = 1e-4


def wait(ticket: Ticket, device: torch.device) -> None:
    """A script runs ahead of its GPU, and the time until that has caught up is compute time."""
    if device.type == "cuda" and not ticket.done():
        queued = torch.cuda.current_stream(device).record_event()
        while not queued.query() and not ticket.done(_POLL_SECONDS):
            pass
    ticket.wait()
