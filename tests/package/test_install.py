"""What C++ users get from this build. `./run check-packages` tries it on clean systems."""

import re
import shutil
import struct

import numpy as np
import pytest
from safetensors.numpy import load_file

from project import BUILD, CMAKE, COMPILER, SOURCES, cached, configure, run, summary_of

pytestmark = pytest.mark.slow

CONSUMER = SOURCES / "tests/package/consumer"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """This build, installed in one place and moved to another."""
    folder = tmp_path_factory.mktemp("installed")
    run(CMAKE, "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved prefix")


def build_against(prefix, project, build):
    warnings = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wshadow -Wno-missing-field-initializers -Werror"
    configure(project, build, f"-DCMAKE_PREFIX_PATH={prefix}", warnings)
    run(CMAKE, "--build", build)


def launch(prefix, directory, *arguments):
    run(prefix / "bin/paceline", "launch", "--out", directory, *arguments)
    return summary_of(directory)


def test_the_example_builds_and_trains_with_two_workers_as_with_one(prefix, tmp_path):
    build_against(prefix, prefix / "share/doc/paceline/examples/logistic_regression", tmp_path)
    weights = []
    for workers in (1, 2):
        directory = tmp_path / f"run{workers}"
        summary = launch(prefix, directory, "-n", workers, tmp_path / "logistic_regression")
        assert (summary["workers"], summary["samples"]) == (workers, 200 * 128)
        assert summary["val_accuracy"] > 0.95
        weights.append(load_file(directory / "model.safetensors")["weights"])
    np.testing.assert_allclose(*weights, atol=1e-4)


def test_the_library_asks_for_nothing_but_the_standard_library(prefix):
    headers = list((prefix / "include/paceline").iterdir())
    assert 3 <= len(headers) <= 30
    ours = {f"<paceline/{header.name}>" for header in headers}
    for header in headers:
        for name in re.findall(r"^#include (\S+)", header.read_text(), re.M):
            assert name in ours or re.fullmatch(r"<\w+(\.h)?>", name), header
    for file in (prefix / "lib/cmake/paceline").iterdir():
        assert not re.search("LINK_LIBRARIES|LINK_DEPENDENT|find_dependency", file.read_text())


def test_the_library_throws_typed_errors_and_finds_its_own_cuda_module(prefix, tmp_path):
    build_against(prefix, CONSUMER, tmp_path)
    # An empty module shows where the library looks for it, and loads nothing of NVIDIA's.
    module = prefix / "lib/libpaceline-cuda.so"
    module.write_bytes(b"")
    output = run(tmp_path / "consumer")
    assert "sum 2 4" in output
    assert re.search("caught: .*nonsense", output)
    assert f"caught: cannot load {module}" in output


def test_a_project_that_holds_the_sources_can_use_either_name_and_installs_nothing(tmp_path):
    configure(CONSUMER, tmp_path, f"-DPACELINE={SOURCES}", "-DPACELINE_CUDA=OFF")
    # Linking would take minutes. This build has linked both libraries for programs of its own.
    objects = ["CMakeFiles/by_path.dir/by_path.cpp.o", "CMakeFiles/consumer.dir/main.cpp.o"]
    run(CMAKE, "--build", tmp_path, "--target", *objects)
    run(CMAKE, "--install", tmp_path, "--prefix", tmp_path / "prefix")
    assert not (tmp_path / "prefix").exists()


@pytest.mark.skipif(
    not (shutil.which("dpkg-shlibdeps") and COMPILER.startswith("/usr/")),
    reason="this build is not from a Debian system's packages",
)
def test_the_debian_package_depends_on_what_it_links_and_trains_with_two_workers(tmp_path):
    run(cached("CMAKE_CPACK_COMMAND"), "-B", tmp_path, cwd=BUILD)
    (package,) = tmp_path.glob("paceline_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    for needed in ("libabsl", "libdnnl", "libjpeg", "libprotobuf", "libsodium", "libssl", "libzmq"):
        assert needed in depends
    assert not re.search("-dev|cublas|cudnn", depends)

    run("dpkg-deb", "--extract", package, tmp_path / "root")
    usr = tmp_path / "root/usr"
    assert "<paceline/ticket.h>" in (usr / "include/paceline/kvstore.h").read_text()
    assert (usr / "lib/libpaceline.so").exists()
    assert (usr / "lib/paceline/attach/sitecustomize.py").is_file()
    assert (usr / "share/doc/paceline/licenses/libfmt-dev").exists()
    module = "lib/libpaceline-cuda.so"
    assert (usr / module).exists() == (BUILD / module).exists()

    images = tmp_path / "train-images-idx3-ubyte"
    images.write_bytes(struct.pack(">4I", 0x803, 64, 8, 8) + bytes(range(256)) * 16)
    labels = tmp_path / "train-labels-idx1-ubyte"
    labels.write_bytes(struct.pack(">2I", 0x801, 64) + bytes(range(4)) * 16)
    worker = ["paceline-worker", "--network", "mlp", "--batch-size", 16, "--num-epochs", 1]
    summary = launch(usr, tmp_path / "run", "-n", 2, *worker, "--data-train", images)
    assert (summary["workers"], summary["samples"]) == (2, 64)
