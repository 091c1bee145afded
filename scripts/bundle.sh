#!/usr/bin/env bash
# Behind `./run bundle`. Packs the built programs with the libraries that another Linux host may lack.
# Usage: scripts/bundle.sh BUILD_DIR [ARCHIVE]
set -euo pipefail

root="$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")"

if (($# < 1 || $# > 2)) || [[ "${2:-x.tar.xz}" != [!-]*.tar.xz ]]; then
  echo "Usage: ./run bundle [ARCHIVE.tar.xz]" >&2
  exit 2
fi
build_dir="$1"
archive="${2:-$build_dir/paceline-linux-$(uname -m).tar.xz}"
limit_bytes=25000000
# Every host has the C and C++ runtimes, which NVIDIA's libraries need too. Those libraries are not
# linked: the CUDA module opens the host's.
left_out='^(ld-linux|lib(c|m|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s)\.so)'

if [[ ! -d "$(dirname "$archive")" ]]; then
  echo "error: the folder of $archive does not exist." >&2
  exit 1
fi
stage="$(mktemp -d)"
trap 'rm -rf "$stage" "$archive.partial"' EXIT
top="$stage/paceline"
mkdir -p "$top"/{bin,lib,licenses,bench}

cp "$build_dir"/bin/paceline* "$top/bin/"
originals=("$build_dir"/bin/paceline*)
module="$build_dir/lib/libpaceline-cuda.so"
if [[ -e "$module" ]]; then
  cp "$module" "$top/lib/"
  originals+=("$module")
else
  echo "warning: this build has no GPU back end, so the bundle trains on CPUs only." >&2
fi

carried=()
while read -r name path; do
  [[ ! "$name" =~ $left_out ]] || continue
  if [[ ! -e "$path" ]]; then
    echo "error: the programs need $name, which this host lacks." >&2
    exit 1
  fi
  install -m 644 "$path" "$top/lib/$name"
  [[ "$name" == libjbig* ]] || carried+=("$path")
done < <(ldd "${originals[@]}" | sed -nE 's/^\s*(\S+) => (.*[^)]$|(.*) \(0x.*)/\1 \3/p' | sort -u)
"$root/scripts/without_jbig.sh" "$top/lib"
"$root/scripts/licenses.sh" "$top/licenses" "${carried[@]}" ||
  echo "warning: add those licences before you pass the bundle on." >&2

strip --strip-unneeded "$top"/bin/* "$top"/lib/*
# shellcheck disable=SC2016
for file in "$top"/bin/* "$top"/lib/*; do patchelf --set-rpath '$ORIGIN/../lib' "$file"; done
install -D -m 644 -t "$top/lib/paceline/attach" "$root/python/attach/sitecustomize.py"
cp -r "$root/LICENSE" "$root/README.md" "$root/docs" "$top/"
"$root/scripts/zip_gpu_kit.sh" bench "$top/bench/gpu.py"
"$top/bin/paceline" --version >/dev/null

tar --create --directory "$stage" --sort=name --owner=0 --group=0 --numeric-owner paceline |
  xz --threads=0 >"$archive.partial"
bytes="$(stat --format=%s "$archive.partial")"
if ((bytes >= limit_bytes)); then
  echo "error: the bundle would take $bytes bytes, and the limit is $limit_bytes. The largest files:" >&2
  du --bytes "$top"/bin/* "$top"/lib/* | sort -rn | sed -n "1,5s|$top/||p" >&2
  exit 1
fi
mv "$archive.partial" "$archive"

newest() {
  objdump -p "$top"/bin/* "$top"/lib/*.so* | grep -oP "\\b$1_\\K[0-9.]+$" | sort -V | tail -n 1
}
echo "$archive: $(numfmt --to=si --format=%.1f --suffix=B "$bytes")"
echo "It needs glibc $(newest GLIBC) and a libstdc++ with GLIBCXX_$(newest GLIBCXX), or later ones."
echo "Unpack it anywhere with tar -xf, and run paceline/bin/paceline selftest --gpus 0"
