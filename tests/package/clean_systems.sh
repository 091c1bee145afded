#!/usr/bin/env bash
# Behind `./run check-packages`. Installs Paceline in each of the documented ways on a minimal Debian
# system of this host's release, which has no checkout and none of the build's libraries, and trains
# there with two workers.
# Usage: tests/package/clean_systems.sh [wheel] [git] [deb] [cmake]
set -euo pipefail

root="$(readlink -f "$(dirname "${BASH_SOURCE[0]}")/../..")"
(($#)) || set -- wheel git deb cmake
for trial in "$@"; do
  if [[ ! "$trial" =~ ^(wheel|git|deb|cmake)$ ]]; then
    echo "error: unknown trial '$trial'; choose wheel, git, deb or cmake." >&2
    exit 2
  fi
done
if ((EUID != 0)); then
  echo "error: making a clean system needs root." >&2
  exit 1
fi

work="$(mktemp -d)"
trap 'rm -rf --one-file-system "$work"' EXIT
# Every system sees this folder as /given.
given="$work/given"
mkdir -p "$given/wheels"
cp -r /usr/share/datasets/fashion-mnist "$root/tests/package/train.py" "$given/"
# The three builds share what they compile.
CCACHE_DIR="$(ccache --get-config cache_dir)"
mkdir -p "$CCACHE_DIR"
export CCACHE_DIR CCACHE_BASEDIR="$root" CCACHE_NOHASHDIR=1

# inside COMMANDS runs them in the current system, with none of this shell's surroundings. Its mounts
# and processes end with it.
inside() {
  local variables=(PATH=/venv/bin:/usr/sbin:/usr/bin HOME=/root DEBIAN_FRONTEND=noninteractive
    PIP_NO_INDEX=1 PIP_FIND_LINKS=/given/wheels "CCACHE_DIR=$CCACHE_DIR" CCACHE_BASEDIR=/tmp
    CCACHE_NOHASHDIR=1) name
  for name in http_proxy CMAKE_BUILD_PARALLEL_LEVEL; do
    [[ -z "${!name:-}" ]] || variables+=("$name=${!name}")
  done
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child bash -ec '
    mount -t proc proc "$0/proc"
    mount --rbind /dev "$0/dev"
    mount --rbind /sys "$0/sys"
    mount --mkdir --bind "$1" "$0/given"
    mount --mkdir --bind "$CCACHE_DIR" "$0$CCACHE_DIR"
    exec chroot "$0" env -i "${@:2}"' \
    "$work/system" "$given" "${variables[@]}" bash -ec "cd; $1"
}

apt_install() {
  inside "apt-get -qq install --no-install-recommends $* >/dev/null"
}

fresh_system() {
  rm -rf --one-file-system "$work/system"
  if [[ -d "$work/base" ]]; then
    cp -a "$work/base" "$work/system"
    return
  fi
  debootstrap --variant=minbase "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" \
    "$work/system" >/dev/null
  cp /etc/hosts "$work/system/etc/"
  inside "apt-get -qq update"
  cp -a "$work/system" "$work/base"
}

# What pip would download is fetched out here, where its settings are.
fresh_system_with_python() {
  if [[ ! -d "$work/pip" ]]; then
    /usr/bin/python3 -m venv "$work/pip"
    "$work/pip/bin/pip" download --quiet --dest "$given/wheels" cmake ninja numpy pybind11 \
      scikit-build-core
  fi
  fresh_system
  apt_install python3-venv
  inside "python3 -m venv /venv"
}

results=()
# train LABEL LEAST_ACCURACY COMMAND. With an accuracy of 0, the command checks itself.
train() {
  inside "paceline launch -n 2 --out run --overwrite $3"
  results+=("$(python3 - "$1" "$2" "$work/system/root/run" <<'PYTHON'
import json, pathlib, sys
label, least, run = sys.argv[1], float(sys.argv[2]), pathlib.Path(sys.argv[3])
summary = json.loads((run / "summary.json").read_text())
accuracy = summary.get("val_accuracy") or 0
assert summary["status"] == "ok" and summary["workers"] == 2 and accuracy >= least, summary
assert (run / "model.safetensors").exists() and (run / "report.html").exists()
print(f"{label}: ok with 2 workers" + (f", accuracy {accuracy:.3f}" if least else ""))
PYTHON
  )")
}

train_images() {
  train "$1, paceline-worker" 0.75 "paceline-worker --network mlp --batch-size 64 --num-epochs 1 \
    --data-train /given/fashion-mnist/train-images-idx3-ubyte.gz \
    --data-val /given/fashion-mnist/t10k-images-idx3-ubyte.gz"
}

# With no driver, the module must get as far as asking for NVIDIA's libraries.
check_cuda_module() {
  [[ -n "$(find "$work/system" -name libpaceline-cuda.so)" ]] || return 0
  inside "paceline selftest --gpus 0 2>&1 | grep -E 'cu(BLAS|DNN) is missing'"
}

newest() {
  find "$root/dist" -maxdepth 1 -name "$1" -printf '%T@ %p\n' | sort -n | sed -n '$s/^[^ ]* //p'
}

try_wheel() {
  PATH="/usr/bin:$PATH" "$root/run" wheel
  cp "$(newest '*.whl')" "$given/"
  fresh_system_with_python
  inside "pip install --quiet /given/*.whl
    if ldconfig -p | grep -E 'libzmq|libdnnl|libprotobuf|libfmt|libgomp'; then exit 1; fi"
  train_images wheel
  train "wheel, Python" 0 "python /given/train.py"
  check_cuda_module
}

# Installs only what each failure asks for.
try_git() {
  git clone --quiet --bare "$root" "$given/paceline.git"
  fresh_system_with_python
  apt_install git ccache
  local failures=0 asked
  until inside "pip install git+file:///given/paceline.git" >"$work/pip.log" 2>&1; do
    asked="$(sed -n '/apt-get install/{s/.*apt-get install //p;q}' "$work/pip.log")"
    if [[ -z "$asked" ]] || ((++failures > 2)); then
      cat "$work/pip.log" >&2
      return 1
    fi
    echo "pip failed, and asked for: $asked"
    apt_install "$asked"
  done
  train_images "pip from git"
  train "pip from git, Python" 0 "python /given/train.py"
}

fresh_system_with_deb() {
  if [[ ! -e "$given/paceline.deb" ]]; then
    "$root/run" deb
    cp "$(newest '*.deb')" "$given/paceline.deb"
  fi
  fresh_system
  apt_install /given/paceline.deb
}

try_deb() {
  fresh_system_with_deb
  train_images deb
  check_cuda_module
}

try_cmake() {
  fresh_system_with_deb
  apt_install g++ cmake make
  inside "test ! -e /usr/include/zmq.h -a ! -e /usr/include/google -a ! -e /usr/include/fmt
    cmake -S /usr/share/doc/paceline/examples/logistic_regression -B build
    cmake --build build"
  train find_package 0.95 build/logistic_regression
}

for trial in "$@"; do
  echo "== $trial"
  "try_$trial"
done
printf '%s\n' "${results[@]}"
