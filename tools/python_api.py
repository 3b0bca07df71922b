"""Writes docs/python-api.md from the package's docstrings, with griffe2md.

Run it as `./dev exec python tools/python_api.py`. It reads the sources and imports none of them, so the page
does not depend on which frameworks are installed. It writes nothing while a public name lacks documentation.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import griffe2md  # type: ignore[import-untyped]

COMMAND = "./dev exec python tools/python_api.py"
MODULES = ("ckpt", "ckpt.dcp", "ckpt.lightning", "ckpt.huggingface")

# These names come first, in this order. The others follow in the order of their module's __all__.
FIRST = (
    *("Manager", "Progress", "Advice", "MicroBatch", "EXIT_PREEMPTED", "save", "load", "Store", "Checkpoint"),
    *("CheckpointInfo", "RunSummary", "PruneReport", "RollbackReport", "read_health", "HealthReport"),
)

# The page spells out the package's private type aliases. An empty text leaves the type out.
TYPE_ALIASES = {
    r"(_types\.)?PathLike": "str | os.PathLike",
    r"\bRef\b": "int | str",
    r"\b(Batch|_Trainer)\b": "Any",
    r"Unpack\[Retention\]|builtins\.": "",
}

PARSER: griffe.GoogleOptions = {
    "returns_multiple_items": False,
    "returns_named_value": False,
    "warnings": False,
}
RENDERER = {
    "filters": [],
    "heading_level": 3,
    "line_length": sys.maxsize,  # Otherwise the signatures would depend on whether Black is installed.
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "summary": False,
}

Entry = Any  # A griffe.Object, or a griffe.Alias that gives one its public path.


def sections_of(entry: Entry, *kinds: str) -> list[Any]:
    return [it for it in entry.docstring.parsed if it.kind.value in kinds] if entry.docstring else []


def members_of(entry: Entry) -> list[Entry]:
    """Returns a class's public members. A subclass of a framework's class has only that framework's hooks."""
    if not entry.is_class or any(str(it) != "Exception" for it in entry.bases):
        return []
    return [it for name, it in entry.members.items() if not name.startswith("_")]


def is_field(member: Entry) -> bool:
    return bool(member.is_attribute and "property" not in member.labels)


def takes_arguments(entry: Entry) -> bool:
    """Whether users call it. They get the data classes and a Checkpoint as results instead."""
    is_result = "dataclass" in entry.labels or entry.name == "Checkpoint"
    return bool(entry.is_function or (entry.is_class and not is_result))


def entries_of(module: Entry) -> list[Entry]:
    """Returns what the module exports. A type that only a field leads to follows the class of that field."""

    def with_field_types(entry: Entry) -> Iterator[Entry]:
        yield entry
        for field in filter(is_field, members_of(entry)):
            for name in re.findall(r"\w+", str(field.annotation)):
                kind = entry.module.members.get(name)
                if kind and not kind.is_alias and kind.is_class and name not in module.exports:
                    yield from with_field_types(kind)

    names = sorted(module.exports, key=lambda it: FIRST.index(it) if it in FIRST else len(FIRST))
    return [it for name in names for it in with_field_types(module[name])]


def gaps_in(entry: Entry) -> Iterator[str]:
    """Yields what the docstrings of an entry and its members lack, or name although it does not exist."""
    if not entry.docstring:
        yield f"{entry.path} has no docstring"
        return
    arguments = {it.name for it in entry.parameters} - {"self"} if takes_arguments(entry) else set()
    fields = {it.name for it in members_of(entry) if is_field(it)}
    for title, kind, names in (("Args", "parameters", arguments), ("Attributes", "attributes", fields)):
        items = [it for section in sections_of(entry, kind) for it in section.value]
        documented = {it.name.lstrip("*") for it in items if it.description}
        yield from (f"{entry.path} lacks `{it}` under {title}" for it in sorted(names - documented))
        yield from (f"{entry.path} has an unknown `{it}` under {title}" for it in sorted(documented - names))
    if entry.is_function and str(entry.returns) != "None" and not sections_of(entry, "returns", "yields"):
        yield f"{entry.path} lacks Returns or Yields"
    for member in members_of(entry):
        if not is_field(member):
            yield from gaps_in(member)


def type_text(annotation: object, anchors: dict[str, str]) -> str:
    text = str(annotation or "")
    for alias, spelled_out in TYPE_ALIASES.items():
        text = re.sub(alias, spelled_out, text)
    return re.sub(r"\w+", lambda it: f"[{it[0]}](#{anchors[it[0]]})" if it[0] in anchors else it[0], text)


def adapt_to_github(entry: Entry, anchors: dict[str, str]) -> None:
    """Rewrites the parsed docstring's lists, because griffe2md's own links are for MkDocs."""
    for section in sections_of(entry, "parameters", "attributes", "returns", "yields", "raises"):
        for item in section.value:
            item.annotation = type_text(item.annotation, anchors)
            # Only a nested list's items keep their own lines. Another line might start like a list by chance.
            item.description = re.sub(r"\n(?!- ) *", " ", item.description).replace("\n", "\n  ")
            if getattr(item, "name", ""):
                item.name = f"`{item.name}`"
    # The template for attributes would link each field to a heading that it does not have.
    entry.docstring.parsed[:] = [
        griffe.DocstringSectionParameters(it.value, "Attributes:") if it.kind.value == "attributes" else it
        for it in entry.docstring.parsed
    ]


def render(entry: Entry, anchors: dict[str, str]) -> str:
    members = [it for it in members_of(entry) if not is_field(it)]
    settings = RENDERER | {
        "members": [it.name for it in members],
        "merge_init_into_class": takes_arguments(entry),
        # A type that is not exported has no public path.
        "show_root_full_path": "._" not in entry.path,
    }
    for it in (entry, *members):
        adapt_to_github(it, anchors)
    return str(griffe2md.render_object_docs(entry, settings))


def anchor_of(entry: Entry) -> str:
    return str(entry.name if "._" in entry.path else entry.path).replace(".", "").lower()


def tidy_code(block: re.Match[str]) -> str:
    """Wraps a signature, with the quotes that ruff wants. An attribute's heading says all that it has."""
    code = block[1].replace("'", '"')
    return f"```python\n{textwrap.fill(code, 100, subsequent_indent='    ')}\n```" if "(" in code else ""


def page_of(modules: dict[Entry, list[Entry]]) -> str:
    anchors = {it.name: anchor_of(it) for entries in modules.values() for it in entries if it.is_class}
    parts = [
        "# Python API",
        "This page describes each public name of the package `ckpt`. Its terms are in docs/concepts.md.",
        f"<!-- Edit the docstrings and not this page, and then run: {COMMAND} -->",
        "\n".join(
            f"- `{module.path}`: " + ", ".join(f"[`{it.name}`](#{anchor_of(it)})" for it in entries)
            for module, entries in modules.items()
        ),
    ]
    for module, entries in modules.items():
        parts += [f"## `{module.path}`", module.docstring.value, *(render(it, anchors) for it in entries)]
    page = re.sub(r"```python\n(.*?)\n+```", tidy_code, "\n\n".join(parts))
    page = re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", page)
    return re.sub(r"\n{3,}", "\n\n", page).strip() + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[1], help="the repository")
    options = parser.parse_args()
    package = griffe.load(
        "ckpt",
        search_paths=[options.root / "python"],
        try_relative_path=False,
        allow_inspection=False,
        docstring_parser="google",
        docstring_options=PARSER,
    )
    modules = {it: entries_of(it) for it in map(package.modules_collection.get_member, MODULES)}
    if gaps := [
        gap for module, entries in modules.items() for it in (module, *entries) for gap in gaps_in(it)
    ]:
        sys.exit("\n".join([*gaps, f"Complete these docstrings, and then run: {COMMAND}"]))
    page, path = page_of(modules), options.root / "docs/python-api.md"
    if not options.check:
        path.write_text(page, encoding="utf-8")
    elif not path.exists() or path.read_text(encoding="utf-8") != page:
        sys.exit(f"docs/python-api.md does not match the docstrings. To update it, run: {COMMAND}")


if __name__ == "__main__":
    main()
