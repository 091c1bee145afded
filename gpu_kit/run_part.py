"""Prints the rows of one part. Arguments: the file of its context, and its MODULE:FUNCTION."""

import pkgutil
import sys
from pathlib import Path

from gpu_kit.context import Context, attempt

if __name__ == "__main__":
    rows = pkgutil.resolve_name(sys.argv[2])
    for row in attempt("it could not finish", rows(Context.load(Path(sys.argv[1])))):
        row.emit()
