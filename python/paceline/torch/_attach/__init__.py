"""Runs a script that knows nothing of Paceline. python/attach/sitecustomize.py leads here.

A script that works under torchrun must work here too, with the same result. So nothing is kept in
its objects, nothing keeps them alive, and no worker waits for another where the script might not.
"""

from collections.abc import Mapping

from paceline.torch._attach.attachment import Attachment
from paceline.torch._attach.local_attachment import LocalAttachment


def attach(variables: Mapping[str, str], uses_paceline: bool) -> Attachment | LocalAttachment:
    """`variables` are the launcher's. With --local-steps the user has asked for another result."""
    is_local = variables.get("PACELINE_LOCAL_STEPS") and "DMLC_PS_ROOT_URI" in variables
    return (LocalAttachment if is_local else Attachment)(variables, uses_paceline)
