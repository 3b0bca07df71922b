"""Installs libckpt in the ways that the manual gives."""

import re
import shutil
import sys

import pytest
from manual import APT_GET, BUILDS, ROOT, commands_like, run_commands, runnable_in, snippets

import ckpt

# Debian's package for each library that cmake/dependencies.cmake looks for.
DEBIAN_PACKAGES = {
    "Boost": "libboost-filesystem-dev",
    "CLI11": "libcli11-dev",
    "Threads": "g++",
    "TOMLPP_INCLUDE_DIR": "libtomlplusplus-dev",
    "XXHASH_INCLUDE_DIR": "libxxhash-dev",
    "ZLIB": "zlib1g-dev",
    "ZSTD_INCLUDE_DIR": "libzstd-dev",
    "ZSTD_LIBRARY": "libzstd-dev",
    "fmt": "libfmt-dev",
    "nlohmann_json": "nlohmann-json3-dev",
}


@pytest.mark.parametrize("code", snippets("sh", where=BUILDS.search))
def test_installing_gives_a_command_that_works(tmp_path, monkeypatch, code):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "runs"))
    monkeypatch.chdir(source)
    # The build takes less than half as long without optimisation.
    (tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    run_commands(
        runnable_in(code),
        HOME=home,
        CMAKE_GENERATOR="Ninja",
        CMAKE_TOOLCHAIN_FILE=tmp_path / "quick.cmake",
        # pip downloads nothing, and builds with the installed tools. It reads the last setting inverted.
        PIP_TARGET=home / ".local",
        PIP_NO_INDEX=1,
        PIP_NO_DEPS=1,
        PIP_NO_BUILD_ISOLATION=0,
    )
    ckpt.save("run", {"count": 1}, step=1)
    assert "1 checkpoint whole" in run_commands(["~/.local/bin/ckpt verify run"], HOME=home)
    if "pip " in code:
        script = "import ckpt; print(ckpt.__file__, ckpt.load('run'))"
        printed = run_commands([f'{sys.executable} -c "{script}"'], PYTHONPATH=home / ".local")
        assert printed == f"{home}/.local/ckpt/__init__.py {{'count': 1}}\n"
    else:
        assert list(source.glob("dist/libckpt-*.tar.gz"))


def test_apt_get_installs_every_library_that_the_build_needs():
    needed = re.findall(r"find_\w+\((\w+) .*REQUIRED", (ROOT / "cmake/dependencies.cmake").read_text())
    assert set(needed) == DEBIAN_PACKAGES.keys()
    for (packages,) in commands_like(APT_GET):
        assert set(packages.split()) >= set(DEBIAN_PACKAGES.values())


@pytest.mark.parametrize("code", snippets("cmake"))
def test_cmake_lines_are_those_that_the_install_test_builds(code):
    project = (ROOT / "tests/install/project/CMakeLists.txt").read_text()
    lines = code.replace(" URL", " ${CKPT_URL}").replace("(trainer ", "(with_torch ").splitlines()
    assert lines and set(lines) <= {it.strip() for it in project.splitlines()}
