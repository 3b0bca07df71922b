"""The layer check finds each kind of violation, in a small tree made for the purpose."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "tools/check_layers.py"


def check(*arguments):
    return subprocess.run([sys.executable, CHECK, *arguments], capture_output=True, text=True)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("libckpt/src/store/x.cpp", '#include "health/a.hpp"', None),
        ("libckpt/src/store/x.cpp", '#include "ckpt/a.hpp"', None),
        ("libckpt/src/fs/x.cpp", "std::filesystem::read_symlink(path);", None),
        ("ckpt_cli/x.cpp", '#include "api/a.hpp"', None),
        ("libckpt/src/health/x.cpp", '#include "store/a.hpp"', "health may not include store"),
        ("libckpt/src/health/x.cpp", '#include "events/a.hpp"', "health may not include events"),
        ("libckpt/src/health/x.cpp", '#include "../store/a.hpp"', "health may not include store"),
        ("libckpt/src/health/x.cpp", "#  include <store/a.hpp>", "health may not include store"),
        ("formats/x.cpp", '#include "fs/a.hpp"', "formats may not include fs"),
        ("libckpt/include/ckpt/x.hpp", '#include "api/a.hpp"', "a public header may not include api"),
        ("ckpt_cli/report/x.cpp", '#include "store/a.hpp"', "ckpt_cli may not include store"),
        ("python/native/x.cpp", '#include "formats/a.hpp"', "python/native may not include formats"),
        ("libckpt/src/store/x.cpp", "std::filesystem::exists(path);", "goes around the FileSystem seam"),
        ("ckpt_cli/x.cpp", "std::ofstream out(path);", "goes around the FileSystem seam"),
        ("libckpt/torch/src/x.h", '#include "api/a.hpp"', "libckpt/torch may not include api"),
        ("libckpt/src/misc/x.cpp", "", "libckpt/src/misc is in no layer"),
    ],
)
def test_sources(tmp_path, file, line, complaint):
    for folder in ["fs", "health", "events", "store", "api", "../include/ckpt", "../../formats"]:
        write((tmp_path / "libckpt/src" / folder / "a.hpp").resolve())
    write(tmp_path / file, line)
    result = check("--root", tmp_path)
    assert result.returncode == (1 if complaint else 0)
    assert complaint in result.stderr if complaint else result.stderr == ""


def compiled(directory, folder, source):
    output = directory / f"unity_{folder}_cxx.cxx.o"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-xc++", "-c", "-", "-o", output]
    subprocess.run(command, input=source, text=True, check=True)
    return output


def test_file_access_however_it_is_spelled(tmp_path):
    source = """#include <filesystem>
        #include <unistd.h>
        void clear(const std::filesystem::path& path) { remove_all(path); unlink(path.c_str()); }"""
    store = compiled(tmp_path, "store", source)
    complaints = check(store).stderr
    assert "store goes around the FileSystem seam with std::filesystem::remove_all" in complaints
    assert "store goes around the FileSystem seam with unlink" in complaints
    assert check(store.rename(tmp_path / "unity_fs_cxx.cxx.o")).returncode == 0


def test_a_function_that_is_defined_in_a_higher_folder(tmp_path):
    calls, defines = "void note(); void use() { note(); }", "void note() {}"
    assert check(compiled(tmp_path, "store", calls), compiled(tmp_path, "events", defines)).returncode == 0
    result = check(compiled(tmp_path, "events", calls), compiled(tmp_path, "store", defines))
    assert result.returncode == 1
    assert "events may not link to store, which defines note()" in result.stderr
