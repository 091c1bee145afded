#!/usr/bin/env bash
# Behind `./run wheel`. Builds the Python package for PYTHON, or the python3 on PATH, and has
# auditwheel add the libraries that another Linux host may lack.
# Usage: scripts/wheel.sh FOLDER [PYTHON]
set -euo pipefail

root="$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")"
destination="$1"
stage="$(mktemp -d)"
trap 'rm -rf "$stage"' EXIT

"${2:-python3}" -m venv "$stage/tools"
PATH="$stage/tools/bin:$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet 'auditwheel>=6.2' patchelf pybind11 wheel
pip wheel --verbose --no-deps --wheel-dir "$stage/plain" "$root"

auditwheel repair --wheel-dir "$stage/repaired" "$stage"/plain/*.whl 2>"$stage/repair.log" || {
  cat "$stage/repair.log" >&2
  exit 1
}

wheel unpack --dest "$stage/tree" "$stage"/repaired/*.whl >/dev/null
tree="$(echo "$stage"/tree/*)"
"$root/scripts/without_jbig.sh" "$tree/paceline.libs"
carried=()
for library in "$tree"/paceline.libs/*; do
  # auditwheel turns libz.so.1.2 into libz-DIGEST.so.1.2.
  name="$(basename "$library" | sed -E 's/-[0-9a-f]{8}\././')"
  [[ "$name" == libjbig* ]] || carried+=("/usr/lib/$(g++ -print-multiarch)/$name")
done
metadata="$(echo "$tree"/*.dist-info)"
# auditwheel's bill of materials would still list libjbig.
python - "$metadata" <<'PYTHON'
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("sboms/*.json"):
    bill = json.loads(path.read_text())
    bill["components"] = [part for part in bill["components"] if "libjbig" not in part["name"]]
    bill["dependencies"] = [part for part in bill["dependencies"] if "libjbig" not in part["ref"]]
    for part in bill["dependencies"]:
        part["dependsOn"] = [ref for ref in part.get("dependsOn", []) if "libjbig" not in ref]
    path.write_text(json.dumps(bill))
PYTHON
"$root/scripts/licenses.sh" "$metadata/licenses/carried" "${carried[@]}" /usr/include/dlpack/dlpack.h
# The build took pybind11 from pip, and not from the system.
cp "$stage"/tools/lib/python*/site-packages/pybind11-*.dist-info/licenses/LICENSE \
  "$metadata/licenses/pybind11"
[[ -e "$tree/paceline/lib/libpaceline-cuda.so" ]] ||
  echo "warning: this build has no GPU back end, so the wheel trains on CPUs only." >&2

mkdir -p "$destination"
wheel pack --dest-dir "$destination" "$tree"
