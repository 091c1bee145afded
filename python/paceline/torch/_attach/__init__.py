"""Runs a script that knows nothing of Paceline. python/attach/sitecustomize.py leads here.

A script that works under torchrun must work here too, with the same result. So nothing is kept in
its objects, nothing keeps them alive, and no worker waits for another where the script might not.
"""

from paceline.torch._attach.attachment import Attachment

__all__ = ["Attachment"]
