# shellcheck shell=bash
# Sourced by ./run: installs the Debian or Ubuntu packages that are missing.

# "a|b" is one package that releases name differently; the first that exists is taken.
# shellcheck disable=SC2034
build_packages=(
  g++ cmake ninja-build ccache 'pkg-config|pkgconf' libzmq3-dev 'cppzmq-dev|libzmq3-dev'
  libprotobuf-dev protobuf-compiler libboost-dev libjpeg-dev libdnnl-dev 'catch2|libcatch2-dev'
  libcli11-dev libfmt-dev nlohmann-json3-dev zlib1g-dev libhwy-dev libpng-dev libsodium-dev
  libdlpack-dev libutfcpp-dev libisal-dev libhwloc-dev libgif-dev libtiff-dev libwebp-dev libutf8proc-dev
  libssl-dev libabsl-dev
)
# shellcheck disable=SC2034
python_packages=(python3-dev python3-venv pybind11-dev)

is_installed() {
  # Before cppzmq had a package, its header came with libzmq3-dev.
  if [[ "$1" == cppzmq-dev* ]]; then
    [[ -e /usr/include/zmq.hpp ]]
    return
  fi
  local names
  IFS='|' read -ra names <<<"$1"
  [[ "$(dpkg-query --show --showformat='${db:Status-Status};' "${names[@]}" 2>/dev/null)" =~ (^|;)installed ]]
}

# Prints the first of the names that apt can install.
name_in_this_release() {
  local names name
  IFS='|' read -ra names <<<"$1"
  for name in "${names[@]}"; do
    if [[ "$(LC_ALL=C apt-cache policy "^${name//+/[+]}\$")" =~ Candidate:\ [0-9] ]]; then
      echo "$name"
      return
    fi
  done
  echo "error: apt has no package ${1//|/ or }." >&2
  echo "  Paceline needs Debian 12, Ubuntu 24.04 with 'universe' enabled, or a later release." >&2
  return 1
}

install_packages() {
  [[ "${PACELINE_NO_INSTALL:-0}" == 0 && -z "${conda_environment:-}" ]] || return 0
  if ! command -v apt-get >/dev/null || ! command -v dpkg-query >/dev/null; then
    echo "note: this system has no apt, so nothing is installed. It needs its own versions of:" >&2
    echo "  ${*%%|*}" >&2
    return
  fi

  local package missing=()
  for package in "$@"; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  echo "These packages are missing: ${missing[*]%%|*}"
  if ((EUID != 0)); then
    echo "Installing them needs root, through sudo."
    if ! command -v sudo >/dev/null || ! sudo true; then
      echo "error: sudo is not available. Have an administrator run:" >&2
      echo "  apt-get update && apt-get install ${missing[*]%%|*}" >&2
      echo "  If you have them from elsewhere, set PACELINE_NO_INSTALL=1." >&2
      return 1
    fi
    apt=(sudo "${apt[@]}")
  fi

  # One broken third-party source fails the update, but does not keep us from our packages.
  "${apt[@]}" update || echo "warning: apt-get update failed; trying the lists at hand." >&2
  local names=()
  for package in "${missing[@]}"; do
    names+=("$(name_in_this_release "$package")")
  done
  echo "Installing ${names[*]}"
  "${apt[@]}" install --no-install-recommends "${names[@]}"
}
