"""Objects in a state: each kind is stored and rebuilt, also through an export or an import."""

import argparse
import array
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import logging
import operator
import random
import re
import types
import uuid
from collections import defaultdict

import numpy as np
import pytest
import torch
from sample_objects import (
    Box,
    Colour,
    Frozen,
    Holder,
    Level,
    Mode,
    Name,
    Ordered,
    Plain,
    Point,
    Recent,
    Settings,
    Slotted,
    guarded,
)
from subclass_tensors import Boxed, Labelled, Scaled, Watched
from support import assert_same, resume_tracked, run_ckpt, save_tracked, small_model, warnings_in
from torch import nn
from torch.serialization import safe_globals

import ckpt

# Each makes a different value for 0 and for 1.
OBJECTS = {
    "attributes": lambda n: Plain(x=n, inner=Plain(y=[n])),
    "frozen": Frozen,
    "generic": Box,
    "slots": Slotted,
    "getstate": guarded,
    "enum": lambda n: list(Colour)[n],
    "int enum as key": lambda n: {Level(n + 1): Frozen(n), Frozen(n): 1},
    "flags": lambda n: Mode(3 * n),
    "set of objects": lambda n: {Frozen(n), Point(n, 1)},
    "named tuple": lambda n: Point(n, [Frozen(n)]),
    "dict subclass": lambda n: Settings(rate=n),
    "ordered subclass": lambda n: Ordered(b=n, a=2),
    "deque subclass": lambda n: Recent([n], 3),
    "text subclass": lambda n: Name(n),
    "defaultdict": lambda n: defaultdict(Plain, a=Plain(x=n)),
    "functions": lambda n: [nn.functional.gelu, torch.relu, np.tanh, Plain, n],
}
STANDARD = [
    *(argparse.Namespace(a=1), types.SimpleNamespace(b=[2]), slice(1, None, 2), array.array("h", [1, -2])),
    *(
        datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.date(2026, 1, 2),
        datetime.timedelta(1, 2),
    ),
    *(decimal.Decimal("0.10"), fractions.Fraction(1, 3), uuid.UUID(int=5), re.compile("a+", re.I)),
    *(logging.getLogger("trainer"), float, np.float32, torch.channels_last, torch.per_tensor_affine),
]


@pytest.mark.parametrize("name", OBJECTS)
def test_an_object_is_rebuilt_if_the_live_state_holds_its_class(tmp_path, caplog, name):
    make = OBJECTS[name]
    save_tracked(tmp_path, holder=Holder(make(1)), stats={"value": make(1)})
    holder, stats = Holder(make(0)), {"value": make(0)}
    resume_tracked(tmp_path, holder=holder, stats=stats)
    for restored in (holder.value, stats["value"]):
        assert type(restored) is type(make(1)) and restored == make(1)
        assert getattr(type(restored), "maxlen", None) is None or restored.maxlen == 3
    assert warnings_in(caplog) == []
    assert "ckpt.missing" not in repr(ckpt.load(tmp_path))


def test_standard_objects_need_not_be_allowed(tmp_path):
    stream = io.BytesIO(b"abc")
    stream.seek(1)
    boxes = np.array([{"a": 1}, None, [1, 2], (3,)], object).reshape(2, 2)
    ckpt.save(tmp_path, {"all": STANDARD, "stream": stream, "text": io.StringIO("é"), "boxes": boxes}, step=1)
    loaded = ckpt.load(tmp_path)
    assert_same(loaded["all"], STANDARD)
    assert (loaded["stream"].read(), loaded["text"].read()) == (b"bc", "é")
    assert loaded["boxes"].tolist() == boxes.tolist()


def test_generators_in_a_state_go_on_where_they_were(tmp_path):
    def make(seed):
        bits = np.random.MT19937(seed)
        numpy = [np.random.default_rng(seed), np.random.Generator(bits), np.random.RandomState(seed)]
        return [random.Random(seed), torch.Generator().manual_seed(seed), *numpy]

    def draw(own, generator, modern, twister, legacy):
        # NumPy 1 has no way to give a live generator its seed sequence back.
        children = [] if np.__version__.startswith("1.") else modern.spawn(1)
        numbers = [it.normal() for it in (modern, *children, twister, legacy)]
        return [own.gauss(0, 1), torch.rand(1, generator=generator).item(), *numbers]

    first, second, holder = make(0), make(1), Holder()
    draw(*first)
    save_tracked(tmp_path, generators=first, holder=Holder(first))
    resume_tracked(tmp_path, generators=list(second), holder=holder)
    assert draw(*second) == draw(*holder.value) == draw(*first)


class Attributes(dict):
    __getattr__ = dict.__getitem__

    def __call__(self):
        pass


class OwnDict(dict):
    def __init__(self):
        self.__dict__ = self


def test_iterators_and_odd_dicts_come_back(tmp_path, caplog):
    def state():
        values = [iter([1, 2, 3]), iter(range(1, 9)), itertools.count(1), Attributes(), OwnDict()]
        return Holder([*values, torch.zeros(2).max(0), ..., operator.itemgetter(1)])

    saved, resumed = state(), state()
    assert [next(it) for it in saved.value[:3]] == [1, 1, 1]
    saved.value[3]["a"] = saved.value[4].a = 5
    save_tracked(tmp_path, part=saved)
    resume_tracked(tmp_path, part=resumed)
    assert [next(it) for it in resumed.value[:3]] == [2, 2, 2]
    attributes, own, largest, dots, second = resumed.value[3:]
    assert (attributes.a, own.a, vars(own) is own, largest.values, dots, second("ab")) == (
        5,
        5,
        True,
        0,
        ...,
        "b",
    )
    assert warnings_in(caplog) == []


def test_a_dense_subclass_that_is_not_allowed_resumes_as_a_plain_tensor(tmp_path, caplog):
    class Image(torch.Tensor):
        pass

    best = torch.ones(2).as_subclass(Image)
    best.meta = Plain()
    save_tracked(tmp_path, state={"best": best})
    resume_tracked(tmp_path, state=(live := {"best": None}))
    assert_same(live, {"best": torch.ones(2)})
    assert ["is a plain tensor now" in it for it in warnings_in(caplog)] == [True]


def test_an_enum_member_that_is_gone_is_a_mismatch(tmp_path):
    save_tracked(tmp_path, holder=Holder(Level.HIGH))
    with pytest.raises(ckpt.Error, match=r"Level\.HIGH, and that class has no such member"):
        resume_tracked(tmp_path, holder=Holder(enum.IntEnum("Level", "LOW", module=Level.__module__).LOW))


def test_shared_objects_and_cycles_keep_their_identity(tmp_path):
    parent = Plain(children=[], x=5)
    parent.children += [Plain(parent=parent, siblings=parent.children) for _ in range(2)]
    parent.call = functools.partial(parent.method)
    save_tracked(tmp_path, holder=Holder({"first": parent, "second": parent.children[1]}))
    holder = Holder([Plain(), functools.partial(Plain().method)])
    resume_tracked(tmp_path, holder=holder)
    first, second = holder.value.values()
    assert first.children[1] is second is second.siblings[1] and second.parent is first is not parent
    first.x = 6
    assert first.call() == 6
    with safe_globals([Plain, Plain.method, functools.partial, types.MethodType]):
        alone = ckpt.load(tmp_path, only="holder.value.second")["holder"]["value"]["second"]
    assert alone.parent.children[1] is alone
    inert = ckpt.load(tmp_path)["holder"]["value"]
    assert inert["second"].value["attributes"]["parent"].tag == "python.same"


def test_tensors_in_objects_keep_their_strides_and_kind(tmp_path):
    basis = torch.randn(6, 4).T[:2]
    layer = nn.Linear(2, 2)
    save_tracked(tmp_path, holder=Holder(Plain(basis=basis, layer=layer, wide=torch.ones(1).expand(3))))
    holder = Holder(Plain(layer=nn.Linear(1, 1)))
    resume_tracked(tmp_path, holder=holder)
    assert_same([holder.value.basis, holder.value.wide], [basis, torch.ones(3)])
    assert holder.value.basis.stride() == basis.stride()
    assert type(holder.value.layer.weight) is nn.Parameter and holder.value.layer.weight.requires_grad
    assert_same(holder.value.layer(torch.ones(2)), layer(torch.ones(2)))


def test_each_kind_of_tensor_subclass_comes_back(tmp_path):
    values = torch.arange(3.0)
    labelled = values.clone().as_subclass(Labelled)
    labelled.unit = "m"
    masked = np.ma.array([1, 2], mask=[0, 1])
    saved = [
        Scaled(values, 0.5),
        Boxed(values),
        torch.Tensor._make_subclass(Watched, values),
        labelled,
        masked,
    ]
    save_tracked(tmp_path, holder=Holder(saved))
    inert = ckpt.load(tmp_path)["holder"]["value"]
    assert_same([inert[0].value["tensors"]["codes"], inert[3]], [values, values])
    holder = Holder()
    with safe_globals(list(map(type, saved))):
        resume_tracked(tmp_path, holder=holder)
    scaled, boxed, watched, labelled, masked = holder.value
    assert list(map(type, holder.value)) == list(map(type, saved))
    assert_same([scaled.codes, boxed.inner, watched + 0, labelled.as_subclass(torch.Tensor)], [values] * 4)
    assert (scaled.scale, labelled.unit, masked.tolist()) == (0.5, "m", [1, None])


def test_objects_survive_an_export_and_an_import(tmp_path):
    def state(number):
        return [
            Plain(basis=torch.full((3, 2), number).T, point=Point(number, 2)),
            Scaled(torch.ones(2), number),
        ]

    for step in (1, 2):
        ckpt.save(tmp_path / "run", {"model": small_model(), "holder": Holder(state(step))}, step=step)
    assert "holder.value.1.tensors.codes" in run_ckpt("inspect", tmp_path / "run", "--stats").stdout
    first, second = (it.path for it in ckpt.Store(tmp_path / "run").list())
    assert "holder.value.0.attributes.basis.data" in run_ckpt("diff", first, second, expect=5).stdout
    assert "python.object" in run_ckpt("export", tmp_path / "run", "-o", tmp_path / "out.pt").stderr
    assert_same(torch.load(tmp_path / "out.pt")["model"], small_model().state_dict())
    refusal = run_ckpt("export", tmp_path / "run", "-o", tmp_path / "out.safetensors", expect=1)
    assert "holder.value.1 is a torch.subclass" in refusal.stderr
    run_ckpt("import", tmp_path / "out.pt", tmp_path / "copy")
    holder = Holder(state(0))
    resume_tracked(tmp_path / "copy", model=small_model(), holder=holder)
    plain, scaled = holder.value
    assert (plain.point, plain.basis.stride(), scaled.scale) == (Point(2, 2), (1, 2), 2)


def test_the_objects_of_an_imported_pickle_are_rebuilt_without_running_it(tmp_path, caplog):
    values = [Plain(x=1), Point(1, 2), Level.HIGH, Slotted(3), guarded(4), Settings(a=1), io.BytesIO(b"ab")]
    torch.save({"model": small_model().state_dict(), "holder": {"value": values}}, tmp_path / "file.pt")
    run_ckpt("import", tmp_path / "file.pt", tmp_path / "run", "--step", 1)
    holder = Holder()
    resume_tracked(tmp_path / "run", model=small_model(), holder=holder)
    assert holder.value[0].tag == "pickle.object" and "add_safe_globals([Plain])" in warnings_in(caplog)[0]
    with safe_globals(list(map(type, values))):
        resume_tracked(tmp_path / "run", model=small_model(), holder=holder)
    assert values[:-1] == holder.value[:-1] and holder.value[-1].read() == b"ab"
