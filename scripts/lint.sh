#!/usr/bin/env bash
# Behind `./run lint`. Runs every check, even after one fails, and then names those that did.
# Usage: scripts/lint.sh BUILD_DIR JOBS [PATH...]
set -euo pipefail

root="$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")"
build_dir="$(readlink -f "$1")"
jobs="$2"
tools="$root/.tools/lint"

paths=()
for path in "${@:3}"; do
  path="$(realpath --canonicalize-existing --relative-to="$root" -- "$path")"
  paths+=("./$path")
done
((${#paths[@]})) || paths=(.)
cd "$root"

# collect ARRAY FIND_TESTS... gathers the matching source files.
collect() {
  mapfile -d '' "$1" < <(
    find "${paths[@]}" -type d \( -name '.?*' ! -name .ci -o -path './build*' -o -path ./runs \
      -o -path ./dist -o -path ./shared \) -prune -o -type f \( "${@:2}" \) -print0 | sort -z
  )
}

install_python_tools() {
  local wanted=scripts/lint-requirements.txt
  cmp --silent "$wanted" "$tools/requirements.txt" && "$tools/bin/python" -c '' && return
  echo "Installing $(xargs <"$wanted") into $tools"
  python3 -m venv --clear "$tools"
  "$tools/bin/python" -m pip install --quiet --disable-pip-version-check -r "$wanted"
  cp "$wanted" "$tools/requirements.txt"
}

# It reads the types of PyTorch, NumPy and the rest in the environment of the tests.
check_types() {
  scripts/peers.sh torch &&
    "$tools/bin/python" -m mypy --no-error-summary --python-executable .peers/torch/bin/python "$@"
}

failed=()
# check NAME COMMAND...
check() {
  echo "lint: $1"
  "${@:2}" || failed+=("$1")
}

declare -a cpp units python typed shell
collect cpp -name '*.cpp' -o -name '*.h' -o -name '*.cu'
collect units -name '*.cpp'
# The CUDA module can be analysed only where its toolkit was found.
for index in "${!units[@]}"; do
  unit="${units[index]#./}"
  [[ "$unit" != */cuda/* ]] || grep -qF "/$unit\"" "$build_dir/compile_commands.json" ||
    unset 'units[index]'
done
collect python -name '*.py' -o -name '*.pyi'
# Tests need no annotations. The checks beside other systems are programs, and have them.
collect typed \( -name '*.py' -o -name '*.pyi' \) \
  \( ! -path '*/tests/*' -o -path '*/tests/parity/*' \)
collect shell -name '*.sh' -o -name run
if ((${#cpp[@]} + ${#python[@]} + ${#shell[@]} == 0)); then
  echo "error: there is nothing to check in ${paths[*]}" >&2
  exit 2
fi

if ((${#shell[@]})); then
  check shellcheck shellcheck --external-sources "${shell[@]}"
fi
if ((${#python[@]})); then
  install_python_tools
  check "ruff check" "$tools/bin/python" -m ruff check --quiet "${python[@]}"
  check "ruff format" "$tools/bin/python" -m ruff format --check --quiet "${python[@]}"
fi
if ((${#typed[@]})); then
  check mypy check_types "${typed[@]}"
fi
if [[ " ${python[*]} " == *"/tidy"* ]]; then
  check "test of tidy.py" python3 tests/scripts/tidy_test.py --quiet
fi
check layout python3 scripts/check_includes.py "${cpp[@]}" "${python[@]}"
if ((${#cpp[@]})); then
  check clang-format clang-format --dry-run --Werror "${cpp[@]}"
fi
if ((${#units[@]})); then
  check clang-tidy python3 scripts/tidy.py "$build_dir" "$jobs" "${units[@]}"
fi

if ((${#failed[@]})); then
  printf 'lint: %s failed\n' "${failed[@]}" >&2
  exit 1
fi
echo "lint: all clean"
