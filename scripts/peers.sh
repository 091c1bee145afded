#!/usr/bin/env bash
# Installs the systems that Paceline is tested and compared with, each in its own folder under .peers/:
#   .peers/torch/bin/python   PyTorch and torchvision for CPUs, safetensors, Pillow,
#                             huggingface_hub, Matplotlib, pytest
#   .peers/frameworks/bin/python   that PyTorch, with Transformers, Accelerate, PEFT and Lightning
#   .peers/torchft/bin/python   that PyTorch, with torchft
#   .peers/torchrec/bin/python   that PyTorch, with TorchRec and FBGEMM for CPUs
#   .peers/mxnet/bin/python   MXNet 1.9.1
#   .peers/dali/bin/python    NVIDIA DALI, from conda-forge (2 GB)
#   .peers/movielens/ratings.csv   GroupLens's small MovieLens set, from Debian's r-cran-dslabs.
#                             Its terms forbid commercial use.
#   .peers/tensorboard/bin/tensorboard
#   .peers/promtool/bin/promtool   from the system's prometheus package, without its service
#   .peers/kubernetes/bin/    kube-apiserver, kubectl and etcd, from conda-forge, and a python with
#                             Kubeflow Trainer's models
# Usage: scripts/peers.sh [torch] [frameworks] [torchft] [torchrec] [mxnet] [dali] [tensorboard]
#                         [promtool] [kubernetes] [movielens]
# The default is torch and mxnet. What is already there is kept.
set -euo pipefail

peers="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.peers"

imports() {
  "$peers/$1/bin/python" -c "import $2" >/dev/null 2>&1
}

install_torch() {
  local modules="torch, torchvision, safetensors, PIL"
  imports torch "$modules, huggingface_hub, matplotlib, pytest" && return
  if imports torch "$modules"; then
    "$peers/torch/bin/python" -m pip install --quiet huggingface_hub matplotlib pytest && return
  fi
  echo "Installing PyTorch into $peers/torch"
  rm -rf "$peers/torch"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$peers/torch" --override-channels -c conda-forge \
      python=3.11 pytorch-cpu 'torchvision=*=cpu*' safetensors pillow numpy huggingface_hub \
      matplotlib-base pytest
  else
    python3 -m venv "$peers/torch"
    "$peers/torch/bin/python" -m pip install --quiet torch torchvision safetensors pillow numpy \
      huggingface_hub matplotlib pytest
  fi
  "$peers/torch/bin/python" -c "import $modules"
}

# install_over_torch PEER MODULES PACKAGE... makes an environment that sees .peers/torch's packages.
install_over_torch() {
  install_torch
  local folder="$peers/$1" packages=("${@:3}")
  # Importing them takes ten seconds.
  local find='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1].split())))'
  "$folder/bin/python" -c "$find" "torch $2" 2>/dev/null && return
  echo "Installing ${packages[*]} into $folder"
  "$peers/torch/bin/python" -m venv --clear "$folder"
  # --system-site-packages would miss a PyTorch that is in a virtual environment itself.
  local site='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$peers/torch/bin/python" -c "$site" >"$("$folder/bin/python" -c "$site")/torch.pth"
  "$folder/bin/python" -m pip install --quiet "${packages[@]}" && return
  rm -rf "$folder"
  return 1
}

install_frameworks() {
  local packages=(transformers accelerate peft lightning)
  install_over_torch frameworks "${packages[*]}" "${packages[@]}"
}

install_torchft() {
  # It imports a class that later releases of OpenTelemetry lack.
  install_over_torch torchft torchft 'torchft==0.2.*' 'opentelemetry-sdk==1.39.*' \
    'opentelemetry-exporter-otlp-proto-http==1.39.*'
}

install_torchrec() {
  install_over_torch torchrec "tensordict torchmetrics" tensordict torchmetrics tqdm pyre-extensions iopath
  imports torchrec torchrec && return
  # Its own requirements would bring FBGEMM for GPUs. Release 1.8 of both is built for PyTorch 2.13.
  "$peers/torchrec/bin/python" -m pip install --quiet --no-deps 'torchrec==1.8.*' 'fbgemm-gpu-cpu==1.8.*'
  "$peers/torchrec/bin/python" -c "import torchrec"
}

# Called as a condition, where `set -e` does not apply.
install_mxnet() {
  imports mxnet mxnet && return
  echo "Installing MXNet into $peers/mxnet"
  rm -rf "$peers/mxnet"
  # MXNet needs NumPy below 1.24, which has no wheels for Python 3.12 and later.
  if python3 -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then
    python3 -m venv "$peers/mxnet" || return
  elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$peers/mxnet" --override-channels -c conda-forge \
      python=3.11 pip || return
  else
    echo "MXNet needs Python 3.11 or older as python3, or micromamba on PATH." >&2
    return 1
  fi
  "$peers/mxnet/bin/python" -m pip install --quiet --only-binary :all: mxnet==1.9.1 'numpy<1.24' &&
    "$peers/mxnet/bin/python" -c "import mxnet"
}

install_dali() {
  imports dali nvidia.dali && return
  if ! command -v micromamba >/dev/null; then
    echo "DALI needs micromamba on PATH." >&2
    return 1
  fi
  echo "Installing DALI into $peers/dali"
  rm -rf "$peers/dali"
  if micromamba create --yes --quiet --prefix "$peers/dali" --override-channels -c conda-forge \
    python=3.11 nvidia-dali-python && imports dali nvidia.dali; then
    return
  fi
  rm -rf "$peers/dali"
  return 1
}

install_tensorboard() {
  imports tensorboard tensorboard.default && return
  echo "Installing TensorBoard into $peers/tensorboard"
  python3 -m venv --clear "$peers/tensorboard"
  # It imports pkg_resources, which later releases of setuptools lack.
  "$peers/tensorboard/bin/python" -m pip install --quiet tensorboard 'setuptools<81'
}

install_promtool() {
  [[ ! -x "$peers/promtool/bin/promtool" ]] || return 0
  echo "Unpacking promtool into $peers/promtool"
  local package=prometheus
  # Later releases give it a package of its own.
  ! apt-cache show promtool >/dev/null 2>&1 || package=promtool
  rm -rf "$peers/promtool"
  mkdir "$peers/promtool"
  (
    cd "$peers/promtool"
    apt-get -qq download "$package"
    dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components=2 ./usr/bin/promtool
    rm ./*.deb
  )
}

install_kubernetes() {
  imports kubernetes kubeflow_trainer_api && return
  if ! command -v micromamba >/dev/null; then
    echo "Kubernetes needs micromamba on PATH." >&2
    return 1
  fi
  echo "Installing Kubernetes into $peers/kubernetes"
  rm -rf "$peers/kubernetes"
  micromamba create --yes --quiet --prefix "$peers/kubernetes" --override-channels -c conda-forge \
    kubernetes-server kubernetes-client etcd python=3.11 pip
  "$peers/kubernetes/bin/python" -m pip install --quiet kubeflow-trainer-api
}

install_movielens() {
  local folder="$peers/movielens"
  [[ ! -f "$folder/ratings.csv" ]] || return 0
  install_over_torch movielens rdata rdata
  (
    cd "$folder"
    apt-get -qq download r-cran-dslabs
    dpkg-deb --fsys-tarfile ./*.deb | tar -x --strip-components=7 ./usr/lib/R/site-library/dslabs/data
    bin/python "$peers/../tests/parity/movielens_csv.py" Rdata ratings.part
    mv ratings.part ratings.csv
    rm ./*.deb Rdata.*
  )
}

(($#)) || set -- torch mxnet
mkdir -p "$peers"
for peer in "$@"; do
  case "$peer" in
    torch) install_torch ;;
    mxnet) install_mxnet || echo "warning: MXNet cannot run here; comparisons with it are left out." >&2 ;;
    dali) install_dali || echo "warning: DALI cannot run here; comparisons with it are left out." >&2 ;;
    frameworks | torchft | torchrec | tensorboard | promtool | kubernetes | movielens) "install_$peer" ;;
    *)
      echo "error: unknown peer '$peer'; choose torch, frameworks, torchft, torchrec, mxnet, dali, tensorboard, promtool, kubernetes or movielens." >&2
      exit 2
      ;;
  esac
done
