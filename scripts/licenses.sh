#!/usr/bin/env bash
# Gathers the terms of others' code in a package of ours: the headers that are compiled into it, and
# the shared libraries that it carries. They come from the Debian packages that hold those files.
# Usage: scripts/licenses.sh FOLDER [FILE...]
set -euo pipefail

folder="$1"
compiled_in=(/usr/include/{boost/version.hpp,CLI/CLI.hpp,fmt/core.h,google/protobuf/arena.h}
  /usr/include/{absl/base/config.h,hwloc.h,hwy/highway.h,nlohmann/json.hpp,utf8cpp/utf8.h,zmq.hpp})
mkdir -p "$folder"

# With a merged /usr, dpkg knows a file by only one of its two paths.
package_of() {
  local path
  path="$(readlink -f "$1")"
  { dpkg-query --search "$path" "${path#/usr}" 2>/dev/null || true; } | sed -n '1s/[:,].*//p'
}

status=0
rows=()
for file in "${compiled_in[@]}" "${@:2}"; do
  package="$(package_of "$file")"
  terms="/usr/share/doc/$package/copyright"
  if [[ -z "$package" || ! -e "$terms" ]]; then
    echo "Found no licence for $file, which is not from a Debian package with one." >&2
    status=1
    continue
  fi
  install -m 644 "$terms" "$folder/$package"
  # Debian leaves out the texts of the commonest licences.
  while read -r common; do
    [[ ! -f "$common" ]] || install -m 644 "$common" "$folder/"
  done < <(grep -oE '/usr/share/common-licenses/[A-Za-z0-9.-]*[A-Za-z0-9]' "$terms")
  rows+=("$(dpkg-query --show --showformat='${Package}: ${source:Package}=${source:Version}\n' "$package")")
done

cat >"$folder/README" <<TEXT
Each file here has the terms of one package of $(sed -n 's/^PRETTY_NAME=//p' /etc/os-release) whose code
is compiled into Paceline or carried with it. apt-get source NAME=VERSION fetches their sources:

$(printf '  %s\n' "${rows[@]}" | sort -u)

libpaceline-cuda.so, where it is present, contains NVIDIA's CUDA runtime, under the licence of the
CUDA Toolkit.
TEXT
exit "$status"
