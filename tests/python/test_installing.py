"""Checks the manual's CMake install, and the error for missing packages. tests/wheel/ has pip's installs."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from manual import APT_GET, ROOT, commands_like, run_commands, runnable_in, snippets

import ckpt

CMAKE = re.compile(r"^cmake ", re.M)


@pytest.mark.parametrize("code", snippets("sh", where=CMAKE.search))
def test_installing_gives_a_command_that_works(tmp_path, monkeypatch, code):
    source, home = tmp_path / "source", tmp_path / "home"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "runs"))
    monkeypatch.chdir(source)
    # The build takes less than half as long without optimisation.
    (tmp_path / "quick.cmake").write_text('set(CMAKE_CXX_FLAGS_RELEASE -O0 CACHE STRING "")')
    run_commands(
        runnable_in(code), HOME=home, CMAKE_GENERATOR="Ninja", CMAKE_TOOLCHAIN_FILE=tmp_path / "quick.cmake"
    )
    ckpt.save("run", {"count": 1}, step=1)
    assert "1 checkpoint whole" in run_commands(["~/.local/bin/ckpt verify run"], HOME=home)
    assert list(source.glob("dist/libckpt-*.tar.gz"))


@pytest.mark.parametrize("code", snippets("cmake"))
def test_cmake_lines_are_those_that_the_install_test_builds(code):
    project = (ROOT / "tests/install/project/CMakeLists.txt").read_text()
    lines = code.replace(" URL", " ${CKPT_URL}").replace("(trainer ", "(with_torch ").splitlines()
    assert lines and set(lines) <= {it.strip() for it in project.splitlines()}


def error_of_configuring(folder, *settings, **environment):
    """Returns the indented lines of CMake's only error: what is missing, and then three commands."""
    command = ["cmake", "-S", ROOT, "-B", folder / "build", "-G", "Ninja", "-DCKPT_TORCH=OFF", *settings]
    outcome = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert outcome.returncode == 1 and outcome.stderr.count("CMake Error") == 1, outcome.stderr
    return re.findall(r"^    (\S.*)", outcome.stderr, re.M)


def only_within(root):
    """Gives the settings with which CMake finds no library or header outside that folder."""
    kinds = ("INCLUDE", "LIBRARY", "PACKAGE")
    return [f"-DCMAKE_FIND_ROOT_PATH={root}", *(f"-DCMAKE_FIND_ROOT_PATH_MODE_{it}=ONLY" for it in kinds)]


def test_one_error_names_every_missing_library(tmp_path):
    python = ["-DCKPT_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    *missing, apt, _, _ = error_of_configuring(tmp_path, *python, *only_within(tmp_path / "nothing"))
    names = "Boost.Filesystem, CLI11, fmt, toml++, xxHash, zstd, nlohmann/json, zlib, the headers of Python"
    assert ", ".join(re.sub(r" [\d.]+ or later", "", it) for it in missing) == names

    libraries = set(apt.split()[2:]) - {"python3-dev"}
    assert len(libraries) == len(missing) - 1
    for (packages,) in commands_like(APT_GET):
        assert libraries | {"g++"} <= set(packages.split())


def test_without_a_compiler_the_error_has_the_manuals_three_lines(tmp_path):
    lines = error_of_configuring(tmp_path, "-DCKPT_PYTHON=ON", CXX=str(tmp_path / "g++"))
    assert lines[0] == "a C++20 compiler, such as GCC 12 or later"
    manual = re.sub(r" \\\n +", " ", (ROOT / "docs/installing.md").read_text())
    apt, dnf, conda = lines[-3:]
    assert f"\n{dnf}\n" in manual and dnf.startswith("dnf install ")
    assert f"\n{conda}\n" in manual and conda.startswith("conda install ")
    # Only the manual names git, which pip needs for a git URL.
    assert {"git", *apt.split()[2:]} in [set(it.split()) for (it,) in commands_like(APT_GET)]


def test_the_error_leaves_out_what_is_installed(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{it}=ON" for it in ("Boost", "fmt")]
    assert error_of_configuring(tmp_path, *hidden)[:-1] == [
        "Boost.Filesystem 1.74 or later",
        "fmt 9 or later",
        "apt-get install libboost-filesystem-dev libfmt-dev",
        "dnf install boost-devel fmt-devel",
    ]


def test_the_error_gives_the_versions_that_are_too_old(tmp_path):
    files = {
        "lib/cmake/fmt/fmt-config.cmake": "",
        "lib/cmake/fmt/fmt-config-version.cmake": "set(PACKAGE_VERSION 8.1.1)",
        "include/xxhash.h": "#define XXH_VERSION_MAJOR    0\n#define XXH_VERSION_MINOR    7\n",
        "include/toml++/toml.h": "",
        "include/toml++/toml_version.h": "#define TOML_LIB_MAJOR 2\n#define TOML_LIB_MINOR 5\n",
    }
    for name, text in files.items():
        (path := tmp_path / "root/usr" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    compiler = tmp_path / "old-g++"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -std=c++17\n')
    compiler.chmod(0o755)

    lines = error_of_configuring(tmp_path, *only_within(tmp_path / "root"), CXX=str(compiler))
    assert re.fullmatch(r"a C\+\+20 compiler, .* \(found \w+ [\d.]+\)", lines[0])
    assert [it for it in lines[1:] if "found" in it] == [
        "fmt 9 or later (found 8.1.1)",
        "toml++ 3 or later (found 2.5)",
        "xxHash 0.8 or later (found 0.7)",
    ]
