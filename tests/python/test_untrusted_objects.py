"""A checkpoint can't make a load build a class that is not allowed, or call any function."""

import contextlib
import re
import sys

import pytest
import torch
from sample_objects import Frozen, Holder, Level, Plain
from support import assert_same, resume_tracked, save_tracked, small_model
from torch import nn
from torch.serialization import safe_globals

import ckpt


def test_an_unknown_class_is_named_before_anything_changes(tmp_path):
    saved = [Plain(x=Frozen(1), weights=torch.ones(2)), Plain(), nn.functional.gelu]
    save_tracked(tmp_path, model=small_model(1), holder=Holder(saved))
    model, holder = small_model(2), Holder()
    with pytest.raises(ckpt.Error) as refusal:
        resume_tracked(tmp_path, model=model, holder=holder)
    assert refusal.value.code == "mismatch"
    assert "holder.value.0 is a sample_objects.Plain" in str(refusal.value)
    assert re.findall(r"add_safe_globals\(\[(\w+)\]", str(refusal.value)) == ["Plain", "Frozen", "gelu"]
    assert_same(model.state_dict(), small_model(2).state_dict())
    resume_tracked(tmp_path, {"skip": "holder"}, model=model, holder=holder)
    assert holder.value is None
    with safe_globals([Plain, nn.functional.gelu]):
        resume_tracked(
            tmp_path, holder=holder, model=model, other=Holder(Frozen(0)), options={"skip": "other"}
        )
    assert (holder.value[0].x, holder.value[2]) == (Frozen(1), nn.functional.gelu)


def test_a_load_gives_inert_data_unless_all_its_classes_are_allowed(tmp_path):
    ckpt.save(tmp_path, {"it": Plain(x=Frozen(1), weights=torch.ones(2)), "by": {Level.LOW: 1}}, step=1)
    with safe_globals([Plain]):
        loaded = ckpt.load(tmp_path)
    assert (loaded["it"].tag, loaded["it"].value["class"]) == ("python.object", "sample_objects.Plain")
    assert_same(loaded["it"].value["attributes"]["weights"], torch.ones(2))
    assert loaded["by"].value[0][0].value["member"] == "LOW"
    ckpt.save(tmp_path, loaded, step=2)
    with safe_globals([Plain, Frozen, Level]):
        again = ckpt.load(tmp_path)
    assert (again["it"].x, again["by"]) == (Frozen(1), {Level.LOW: 1})


CALLS = []


def rebuild(*arguments):
    CALLS.append(arguments)


class Reduced(Plain):
    def __new__(cls, *arguments, **attributes):
        CALLS.append("new")
        return super().__new__(cls)

    def __reduce__(self):
        return rebuild, (self.x,)


def test_no_function_or_reducer_is_called_even_if_it_is_allowed(tmp_path):
    named = ckpt.Tagged("python.object", {"class": "test_untrusted_objects.rebuild", "arguments": (1,)})
    unimported = ckpt.Tagged("python.object", {"class": "colorsys.Colour", "attributes": {}})
    ckpt.save(tmp_path / "run", {"own": Reduced(x=1), "named": named, "unimported": unimported}, step=1)
    torch.save({"model": {"w": torch.ones(1)}, "pickled": Reduced(x=2)}, tmp_path / "file.pt")
    CALLS.clear()
    sys.modules.pop("colorsys", None)
    with safe_globals([Reduced, rebuild]):
        loaded, pickled = ckpt.load(tmp_path / "run"), ckpt.load(tmp_path / "file.pt")["pickled"]
    assert (loaded["own"].x, loaded["named"], loaded["unimported"]) == (1, named, unimported)
    assert pickled.value["class"] == "test_untrusted_objects.rebuild"
    assert CALLS == [] and "colorsys" not in sys.modules


def noted(*arguments):
    CALLS.append(arguments)


def saved_object(name, **fields):
    return ckpt.Tagged("python.object", {"class": name} | fields)


def test_an_object_in_the_place_of_plain_data_cannot_get_a_function_called(tmp_path):
    function = ckpt.Tagged("python.global", f"{__name__}.noted")
    methods = dict.fromkeys(["keys", "items", "get", "__array__", "__getitem__"], function)
    traps = [
        saved_object("collections.defaultdict", entries={}, option=function),
        saved_object("argparse.Namespace", attributes=methods),
        saved_object("collections.OrderedDict", entries={}, attributes=methods),
    ]
    tags = ["python." + it for it in ("defaultdict", "Counter", "OrderedDict", "deque", "dict", "complex")]
    tags += ["numpy.objects", "numpy.scalars", "numpy.ndarray", "torch.sparse_coo", "torch.Size"]
    classes = ["random.Random", "uuid.UUID", "numpy.float64", "re.Pattern", "builtins.list_iterator"]
    classes += ["builtins.dict", "argparse.Namespace", "torch._C.Generator"]
    for number, trap in enumerate(traps):
        nodes = [ckpt.Tagged(tag, it) for tag in tags for it in (trap, (trap, trap), [trap])]
        for name in classes:
            nodes += [
                saved_object(name, **{it: trap}) for it in ("state", "entries", "attributes", "arguments")
            ]
            nodes.append(saved_object(name, arguments=(trap,)))
        ckpt.save(tmp_path, {f"n{index}": it for index, it in enumerate(nodes)}, step=number)
        with safe_globals([noted]), ckpt.Store(tmp_path).open() as checkpoint:
            for index in range(len(nodes)):
                with contextlib.suppress(ckpt.Error):
                    checkpoint.load([f"n{index}"])
    assert CALLS == []
