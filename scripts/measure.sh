# shellcheck shell=bash
# shellcheck disable=SC2154
# Sourced by ./run: the commands bench and parity, which set Paceline beside other systems.

# build_for_torch [PACKAGE...]
build_for_torch() {
  install_packages "${build_packages[@]}" "${python_packages[@]}" "$@"
  "$root/scripts/peers.sh" torch
  use_torch_python
  build paceline_programs paceline_python
}

# Installs no system package, since a GPU's host often reaches no mirror.
bench_gpu() {
  if ! command -v cmake >/dev/null; then
    echo "error: this host has no CMake. ./run build installs what the build needs." >&2
    echo "  For a host with no network, bring the kit that ./run gpu-kit makes on another." >&2
    exit 1
  fi
  build_programs
  if [[ -d "$build_dir/python/paceline" ]]; then build paceline_python; fi
  exec python3 -m gpu_kit.bench --build "$build_dir" "$@"
}

# Installs and builds what the benchmark NAME needs.
prepare_bench() {
  case "$1" in
    pages) return 0 ;;
    torch | balance | clipping | checkpoint_memory | table_size)
      build_for_torch iproute2
      return
      ;;
    local_quality)
      build_for_torch dataset-fashion-mnist fortunes
      return
      ;;
    scripts)
      "$root/scripts/peers.sh" frameworks
      build_for_torch iproute2
      return
      ;;
    tables)
      build_for_torch iproute2
      "$root/scripts/peers.sh" torchrec
      return
      ;;
    diloco | goodput)
      build_for_torch iproute2 openssh-client
      "$root/scripts/peers.sh" torchft
      return
      ;;
    failover | local_steps | replicas)
      install_packages "${build_packages[@]}" iproute2 openssh-client
      ;;
    accounting | async_and_elastic | checkpoint | plan_check | verdicts | wire_accuracy | worker_loss)
      install_packages "${build_packages[@]}" dataset-fashion-mnist iproute2 python3-fusepy
      ;;
    *)
      [[ ! "$1" =~ ^(scaling|links|curve|packet_loss)$ ]] || install_packages iproute2 iperf3 nftables
      install_packages "${build_packages[@]}" python3-venv
      "$root/scripts/peers.sh"
      ;;
  esac
  build_programs
}

run_bench() {
  export PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}"
  [[ "${1:-}" != gpu ]] || bench_gpu "${@:2}"
  [[ " $* " =~ \ (-h|--help)\  ]] || prepare_bench "${1:-}"
  exec python3 -u -m bench "$@"
}

run_parity() {
  local checks="$root/tests/parity" torch="$root/.peers/torch/bin/python"
  install_packages "${build_packages[@]}" python3-venv
  case "${1:-}" in
    ddp)
      build_for_torch dataset-fashion-mnist
      exec "$torch" "$checks/check_ddp.py" --build "$build_dir" "${@:2}"
      ;;
    frameworks | finetune)
      "$root/scripts/peers.sh" frameworks
      build_for_torch iproute2
      PYTHONPATH="$root" exec python3 "$checks/check_$1.py" --build "$build_dir" "${@:2}"
      ;;
    diloco)
      build_for_torch
      "$root/scripts/peers.sh" torchft
      PYTHONPATH="$root" exec python3 "$checks/check_diloco.py" --build "$build_dir" "${@:2}"
      ;;
    recommender)
      build_for_torch
      "$root/scripts/peers.sh" movielens
      PYTHONPATH="$root:$root/examples:$build_dir/python" \
        exec "$torch" "$checks/check_recommender.py" --build "$build_dir" "${@:2}"
      ;;
    loader)
      "$root/scripts/peers.sh"
      build paceline_programs pixels_probe
      exec "$torch" "$checks/check_loader.py" --build "$build_dir" "${@:2}"
      ;;
    params)
      install_packages dataset-fashion-mnist
      "$root/scripts/peers.sh" mxnet
      build_programs
      exec "$root/.peers/mxnet/bin/python" "$checks/check_params.py" --build "$build_dir" "${@:2}"
      ;;
    telemetry)
      install_packages dataset-fashion-mnist
      "$root/scripts/peers.sh" tensorboard promtool
      build_programs
      exec python3 "$checks/check_telemetry.py" --build "$build_dir" "${@:2}"
      ;;
  esac
  "$root/scripts/peers.sh" torch
  build paceline_programs logits_probe
  exec "$torch" "$checks/check_torchvision.py" --build "$build_dir" "$@"
}
