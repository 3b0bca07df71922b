"""Copies the licences of the libraries that a release bundles: copy_licenses.py PREFIX FOLDER.

conda keeps them in its package cache, which a user may empty, and not in the environment at PREFIX.
"""

import json
import shutil
import sys
from pathlib import Path

BUNDLED = "cli11 fmt libboost-headers nanobind nlohmann_json tomlplusplus xxhash zlib zstd"


def copy_licenses(prefix: Path, folder: Path) -> None:
    for package in BUNDLED.split():
        (record,) = prefix.glob(f"conda-meta/{package}-[0-9]*.json")
        unpacked = Path(json.loads(record.read_text(encoding="utf-8"))["extracted_package_dir"])
        shutil.copytree(unpacked / "info/licenses", folder / package)
    shutil.copytree(prefix / "share/licenses/libstdc++", folder / "libstdc++")


if __name__ == "__main__":
    copy_licenses(Path(sys.argv[1]), Path(sys.argv[2]))
