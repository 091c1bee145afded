"""How ./run and CMake choose between the system's libraries and a conda environment's."""

import itertools
import os
import re
import shutil

import pytest

from project import SOURCES, configure, run, write_script


class Checkout:
    """A copy of ./run, on a system without packages, whose tools only say how they were called."""

    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "build/CMakeCache.txt"
        shutil.copy(SOURCES / "run", folder)
        shutil.copy(SOURCES / "environment.yml", folder)
        shutil.copytree(SOURCES / "scripts", folder / "scripts")
        write_script(folder / "tools/dpkg-query", "exit 1")
        write_script(folder / "tools/apt-cache", "echo Candidate: 1")
        write_script(folder / "tools/sudo", 'exec "$@"')
        for tool in ("apt-get", "c++", "cmake"):
            write_script(folder / "tools" / tool, f'echo "{tool} $*"')

    def environment(self, name, lacking=None):
        """One with a compiler and the packages of environment.yml, but for `lacking`."""
        prefix = self.folder / name
        write_script(prefix / "bin/c++")
        (prefix / "conda-meta").mkdir()
        for package in re.findall(r"^  - (\S+)", (SOURCES / "environment.yml").read_text(), re.M):
            # A longer name must not pass for the one that is lacking.
            suffix = "-extra" if package == lacking else ""
            (prefix / f"conda-meta/{package}{suffix}-1.2-h3_0.json").touch()
        return prefix

    def configured_in(self, prefix):
        (self.folder / "build/CMakeFiles").mkdir(parents=True, exist_ok=True)
        self.cache.write_text(f"CMAKE_CXX_COMPILER:FILEPATH={prefix or '/usr'}/bin/c++\n")

    def run(self, command, active, status=0):
        return run(
            self.folder / "run",
            command,
            status=status,
            CONDA_PREFIX=active or "",
            CXX="",
            PACELINE_NO_INSTALL=0,
            PACELINE_FASHION_MNIST=self.folder / "absent",
            PATH=(f"{active}/bin:" if active else "") + f"{self.folder}/tools:/usr/bin:/bin",
        )


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_run_uses_no_apt_in_an_environment_from_the_file_whatever_its_name(checkout):
    active = checkout.environment("any name")
    output = checkout.run("build", active)
    assert "cmake --build" in output and "apt-get" not in output
    assert "Deactivate" in checkout.run("deb", active, status=1)
    assert "Deactivate" in checkout.run("wheel", active, status=1)
    assert "PACELINE_FASHION_MNIST" in checkout.run("demo", active, status=1)


def test_run_takes_no_other_environment_for_its_own(checkout):
    checkout.configured_in(None)
    output = checkout.run("build", checkout.environment("other", lacking="onednn"))
    assert "apt-get" in output and "the system's compilers are used" in output
    assert checkout.cache.exists()

    output = checkout.run("build", checkout.environment("paceline", lacking="onednn"), status=1)
    assert "lacks onednn." in output and "apt-get" not in output


def test_run_keeps_a_builds_settings_only_while_its_compilers_environment_stays(checkout):
    prefixes = [None, checkout.environment("a"), checkout.environment("b")]
    for before, now in itertools.product(prefixes, repeat=2):
        checkout.configured_in(before)
        checkout.run("build", now)
        assert checkout.cache.exists() == (before == now)


def test_cmake_names_all_missing_packages_at_once_and_takes_none_from_a_foreign_conda(tmp_path):
    for name in ("bin", "conda-meta", "lib/cmake/protobuf"):
        (tmp_path / "conda" / name).mkdir(parents=True)
    package = tmp_path / "conda/lib/cmake/protobuf/protobuf-config.cmake"
    package.write_text('message(FATAL_ERROR "the wrong library was taken")\n')
    absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("fmt", "PNG", "Python")]
    output = configure(
        SOURCES,
        tmp_path / "build",
        "-DPACELINE_PYTHON=ON",
        *absent,
        status=1,
        PATH=f"{tmp_path}/conda/bin:{os.environ['PATH']}",
    )
    assert "wrong library" not in output
    assert "apt-get install libfmt-dev libpng-dev python3-dev\n" in output
