"""Checks that each folder of libckpt/src depends only on folders in lower layers.

With no argument it checks the includes, and that only fs/ touches the file system. Given the core's
object files, it checks what they link to. That also finds a function that is declared in one folder
and defined in a higher one, and file access however it is spelled.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. docs/architecture.md shows the same table.
LAYERS = [
    ["formats"],
    ["fs"],
    ["base"],
    ["pipeline", "health", "events", "retention"],
    ["store"],
    ["mirror", "ranks", "state"],
    ["save", "foreign"],
    ["convert", "tuner"],
    ["trainer", "supervise"],
    ["api"],
]
LEVEL = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}
FRONT_ENDS = ["ckpt_cli", "python/native"]
ADAPTER = "libckpt/torch"  # It is installed as source, so it may include only public headers.

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
DIRECT_IO = re.compile(
    r"\b(std|boost)::filesystem::(?!path\b)\w+|\bstd::[io]?fstream\b|\b(fopen|opendir|readlink)\("
    r"|(?<![\w>])::(open|l?stat|rename|unlink)\(|fs/descriptor\.hpp"
)
IO_SYMBOL = re.compile(
    r"std::filesystem::\w+\(|boost::filesystem::|std::basic_(filebuf|[io]?fstream)"
    r"|(f?open(at|dir)?|creat|(__)?l?x?stat|access|readlink|realpath|rename(at)?|(un|sym)?link(at)?|remove"
    r"|(mk|rm)dir|truncate|ch(mod|own))(64)?$"
)


def source_lines(folder: Path) -> Iterator[tuple[Path, int, str]]:
    for file in sorted(it for it in folder.rglob("*") if it.suffix in (".cpp", ".hpp", ".h", ".inc")):
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
            yield file, number, line


def folder_of(root: Path, path: Path) -> str | None:
    """Returns the layer's folder or the front end that holds `path`, and None for a public header."""
    parts = path.relative_to(root).parts
    if "include" in parts:
        return None
    if parts[:2] == ("libckpt", "src"):
        return parts[2]
    return next((it for it in [*FRONT_ENDS, ADAPTER] if path.is_relative_to(root / it)), parts[0])


def included_folder(root: Path, file: Path, line: str) -> str | None:
    if match := INCLUDE.match(line):
        for base in (file.parent, root / "libckpt/src", root):
            header = (base / match[1]).resolve()
            if header.is_file() and header.is_relative_to(root):
                return folder_of(root, header)
    return None


def may_use(user: str | None, used: str) -> bool:
    if user in FRONT_ENDS:
        return used in (user, "api")
    return user == used or (user in LEVEL and used in LEVEL and LEVEL[used] < LEVEL[user])


def check_sources(root: Path) -> Iterator[str]:
    for entry in sorted((root / "libckpt/src").iterdir()):
        if entry.name not in LEVEL:
            yield f"libckpt/src/{entry.name} is in no layer"
    for top in ["formats", "libckpt/include", "libckpt/src", ADAPTER, *FRONT_ENDS]:
        for file, number, line in source_lines(root / top):
            place, user = f"{file.relative_to(root)}:{number}", folder_of(root, file)
            used = included_folder(root, file, line)
            if used and not may_use(user, used):
                yield f"{place}: {user or 'a public header'} may not include {used}"
            if user != "fs" and (call := DIRECT_IO.search(line)):
                yield f"{place}: {call[0].rstrip('(')} goes around the FileSystem seam"


def check_objects(files: list[Path]) -> Iterator[str]:
    defined_in: dict[str, str] = {}
    needed: list[tuple[str, str]] = []
    for file in files:
        # The build makes one object for each folder, named unity_FOLDER_cxx.cxx.o.
        folder = file.name.split("_")[1]
        listing = subprocess.run(["nm", "--demangle", file], capture_output=True, text=True, check=True)
        for kind, symbol in re.findall(r"^[0-9a-f ]+ (\w) (.+)$", listing.stdout, re.MULTILINE):
            if kind == "U":
                needed.append((folder, symbol))
            elif kind in "TDBR":
                defined_in[symbol] = folder
    for user, symbol in needed:
        if symbol in defined_in and not may_use(user, defined_in[symbol]):
            yield f"{user} may not link to {defined_in[symbol]}, which defines {symbol}"
        if user != "fs" and IO_SYMBOL.match(symbol):
            yield f"{user} goes around the FileSystem seam with {symbol}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", nargs="*", type=Path)
    parser.add_argument("--root", type=Path, default=Path(__file__).parent.parent)
    arguments = parser.parse_args()
    root, objects = arguments.root.resolve(), arguments.objects
    problems = list(check_objects(objects) if objects else check_sources(root))
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
