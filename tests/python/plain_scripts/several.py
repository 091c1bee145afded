"""Runs scripts of this folder in one process, since most of their time is in imports.

Arguments: a folder for their files, and then each script's name and arguments as one word.
"""

import runpy
import sys
from pathlib import Path

folder, *commands = sys.argv[1:]
for name, *arguments in map(str.split, commands):
    sys.argv = [name, folder, *arguments]
    runpy.run_path(str(Path(__file__).with_name(name)), run_name="__main__")
