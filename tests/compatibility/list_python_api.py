"""Prints the package's public names, one a line, with the parameters of those that can be called."""

import dataclasses
import importlib
import inspect
import sys
import typing


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "ckpt"


def parameters_of(function):
    """Leaves out the annotations, and writes a default that a factory makes as `...`."""
    parameters = [it.replace(annotation=it.empty) for it in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters)).replace("<factory>", "...")


def dataclasses_in(annotation):
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from dataclasses_in(argument)


def list_fields(name, kind, exported):
    """A type that is not exported is listed under the field through which a program reaches it."""
    for field, annotation in typing.get_type_hints(kind).items():
        if not field.startswith("_"):
            yield f"{name}.{field}"
            for inner in dataclasses_in(annotation):
                if inner not in exported:
                    yield from list_fields(f"{name}.{field}", inner, exported)


def list_class(name, kind, exported):
    yield name + parameters_of(kind)
    if dataclasses.is_dataclass(kind):
        yield from list_fields(name, kind, exported)
    for base in kind.__mro__[:-1]:
        if not is_ours(base):
            yield f"{name} extends {base.__name__}"
    for member in sorted({it for base in kind.__mro__ if is_ours(base) for it in vars(base)}):
        if member.startswith("_") and member not in ("__enter__", "__exit__"):
            continue
        value = getattr(kind, member)
        if isinstance(value, property):
            yield f"{name}.{member}"
        elif inspect.isroutine(value):
            yield f"{name}.{member}{parameters_of(value)}"


def list_module(module_name):
    module = importlib.import_module(module_name)
    things = {f"{module_name}.{it}": getattr(module, it) for it in module.__all__}
    for name, thing in things.items():
        if inspect.isclass(thing):
            yield from list_class(name, thing, things.values())
        elif callable(thing):
            yield name + parameters_of(thing)
        else:
            yield f"{name} = {thing!r}"


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(*list_module(argument), sep="\n")
