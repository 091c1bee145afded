# shellcheck shell=bash
# Sourced by ./run, which sets `root`: decides between the system's libraries and conda's.

# The active environment, if it was made from environment.yml. Otherwise empty.
conda_environment=""

# Prints the prefix of the conda environment that holds the program, or nothing.
conda_prefix_of() {
  local prefix
  prefix="$(dirname "$(dirname "$1")")"
  [[ "$1" != /* || ! -d "$prefix/conda-meta" ]] || readlink -f "$prefix"
}

# Prints the packages of environment.yml that the active environment lacks.
missing_conda_packages() {
  local name records
  # A record is named NAME-VERSION-BUILD.json.
  records="$(find "$CONDA_PREFIX/conda-meta" -name '*.json' -printf '%f\n' | sed 's/-[^-]*-[^-]*$//')"
  while read -r name; do
    grep -qxF "$name" <<<"$records" || echo "$name"
  done < <(sed -nE '/^dependencies:/,$ s/^  - ([a-z0-9_.-]+).*/\1/p' "${root:?}/environment.yml")
}

# Another project's compilers would not see the system's libraries.
set_aside_conda_compilers() {
  [[ -n "$(conda_prefix_of "$(command -v "${CXX:-c++}")")" ]] || return 0
  echo "note: $CONDA_PREFIX is not from environment.yml, so the system's compilers are used." >&2
  unset CC CXX CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CMAKE_PREFIX_PATH
  local folders
  folders="$(tr : '\n' <<<"$PATH" | grep -vxF "$CONDA_PREFIX/bin" | paste -sd :)"
  PATH="$folders:$CONDA_PREFIX/bin"
}

find_conda_environment() {
  [[ -n "${CONDA_PREFIX:-}" && -d "$CONDA_PREFIX/conda-meta" ]] || return 0
  local missing
  missing="$(missing_conda_packages | xargs)"
  if [[ -z "$missing" ]]; then
    # shellcheck disable=SC2034
    conda_environment="$(readlink -f "$CONDA_PREFIX")"
  elif [[ "${PACELINE_NO_INSTALL:-0}" != 0 ]]; then
    return
  elif [[ "$(basename "$CONDA_PREFIX")" == paceline ]]; then
    echo "error: the active conda environment lacks $missing. Bring it up to date:" >&2
    printf '  conda env update --prefix %q --file %q\n' "$CONDA_PREFIX" "$root/environment.yml" >&2
    return 1
  else
    set_aside_conda_compilers
  fi
}
