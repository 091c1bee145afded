#!/usr/bin/env bash
# Debian's libtiff needs libjbig, which is under the GPL. Paceline refuses a TIFF with that
# compression before libtiff would call it. So in a package that carries its libraries, this puts
# one in its place whose functions have the same names and no code.
# Usage: scripts/without_jbig.sh FOLDER_OF_LIBRARIES
set -euo pipefail
shopt -s nullglob

for library in "$1"/libjbig*; do
  nm --dynamic --undefined-only "$1"/libtiff* |
    sed -nE 's/.* (jbg_\w+).*/void \1(void) { __builtin_trap(); }/p' |
    gcc -x c - -shared -fPIC -s -Wl,-soname,"$(basename "$library")" -o "$library"
done
