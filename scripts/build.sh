# shellcheck shell=bash
# Sourced by ./run, which sets `root`: configures and builds in build/.

build_dir="${root:?}/build"
build_options=()

# One job for each core, as far as there is 1.5 GiB of memory for each.
parallel_jobs() {
  if [[ -n "${CMAKE_BUILD_PARALLEL_LEVEL:-}" ]]; then
    echo "$CMAKE_BUILD_PARALLEL_LEVEL"
    return
  fi
  local bytes file limit jobs cores
  bytes=$(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024))
  for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
    limit="$(cat "$file" 2>/dev/null || true)"
    if [[ "$limit" =~ ^[0-9]+$ ]] && ((limit < bytes)); then bytes=$limit; fi
  done
  jobs=$((bytes / (1536 << 20)))
  cores="$(env -u OMP_NUM_THREADS nproc)"
  echo $((jobs < 1 ? 1 : jobs > cores ? cores : jobs))
}

# CMake remembers its compiler and libraries, which must not be mixed with another environment's.
forget_other_environment() {
  local cache="$build_dir/CMakeCache.txt" earlier
  [[ -e "$cache" ]] || return 0
  earlier="$(conda_prefix_of "$(sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' "$cache")")"
  [[ "$earlier" != "$(conda_prefix_of "$(command -v "${CXX:-c++}")")" ]] || return 0
  echo "note: $build_dir was set up with the compiler of ${earlier:-the system}. Starting afresh." >&2
  rm -r "$cache" "$build_dir/CMakeFiles"
}

# build TARGET...
build() {
  forget_other_environment
  local options=(--log-level=WARNING)
  # Files that are compiled together read the libraries' headers once.
  [[ -e "$build_dir/CMakeCache.txt" ]] || options+=(-G Ninja -DCMAKE_BUILD_TYPE=Release
    -DCMAKE_UNITY_BUILD=ON)
  options+=("${build_options[@]}")
  [[ "${CI:-}" != true ]] || options+=(-DPACELINE_WERROR=ON)
  cmake -S "$root" -B "$build_dir" "${options[@]}"
  cmake --build "$build_dir" --parallel "$(parallel_jobs)" --target "$@"
}

build_programs() {
  build paceline_programs paceline_shared
}

# Has later builds make the Python package for the interpreter that has PyTorch.
use_torch_python() {
  # CMake would keep the headers of the interpreter that it found before.
  build_options+=('-U_Python_*' -DPACELINE_PYTHON=ON "-DPython_EXECUTABLE=$root/.peers/torch/bin/python")
}
