"""Objects in a state: how they are stored, when they are rebuilt, and what happens to those that can't be."""

import argparse
import array
import contextlib
import dataclasses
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
import sys
import threading
import types
import typing
import uuid
from collections import OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from subclass_tensors import Boxed, Labelled, Scaled, Watched
from support import assert_same, resume_tracked, run_ckpt, save_tracked, small_model, train_steps, warnings_in
from torch import nn
from torch.serialization import safe_globals

import ckpt

T = typing.TypeVar("T")


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __eq__(self, other):
        return type(other) is type(self) and vars(other) == vars(self)

    def method(self):
        return self.x


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int


@dataclasses.dataclass
class Box(typing.Generic[T]):
    x: T


class Slotted(Plain):
    __slots__ = ("__hidden", "unset")

    def __init__(self, x):
        self.__hidden = self.x = x

    def __eq__(self, other):
        return super().__eq__(other) and other.__hidden == self.__hidden and not hasattr(other, "unset")


class Guarded(Plain):
    """Its __getstate__ leaves out a lock, and its __setstate__ reads a tensor."""

    def __getstate__(self):
        return torch.tensor(self.x)

    def __setstate__(self, state):
        self.x, self.lock = state.item(), threading.Lock()

    def __eq__(self, other):
        return other.x == self.x and hasattr(other, "lock")


class Settings(dict):
    __getattr__ = dict.__getitem__


class Recent(deque):
    pass


class Ordered(OrderedDict):
    pass


class Name(str):
    pass


class Colour(enum.Enum):
    RED = (1, 0)
    BLUE = (0, 1)


Level = enum.IntEnum("Level", "LOW HIGH")
Mode = enum.Flag("Mode", "READ WRITE")
Point = namedtuple("Point", "x y")


def guarded(x):
    return Guarded(x=x, lock=threading.Lock())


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


def test_an_unknown_class_is_named_before_anything_changes(tmp_path):
    saved = [Plain(x=Frozen(1), weights=torch.ones(2)), Plain(), nn.functional.gelu]
    save_tracked(tmp_path, model=small_model(1), holder=Holder(saved))
    model, holder = small_model(2), Holder()
    with pytest.raises(ckpt.Error) as refusal:
        resume_tracked(tmp_path, model=model, holder=holder)
    assert refusal.value.code == "mismatch"
    assert "holder.value.0 is a test_objects.Plain" in str(refusal.value)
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
    assert (loaded["it"].tag, loaded["it"].value["class"]) == ("python.object", "test_objects.Plain")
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
    named = ckpt.Tagged("python.object", {"class": "test_objects.rebuild", "arguments": (1,)})
    unimported = ckpt.Tagged("python.object", {"class": "colorsys.Colour", "attributes": {}})
    ckpt.save(tmp_path / "run", {"own": Reduced(x=1), "named": named, "unimported": unimported}, step=1)
    torch.save({"model": {"w": torch.ones(1)}, "pickled": Reduced(x=2)}, tmp_path / "file.pt")
    CALLS.clear()
    sys.modules.pop("colorsys", None)
    with safe_globals([Reduced, rebuild]):
        loaded, pickled = ckpt.load(tmp_path / "run"), ckpt.load(tmp_path / "file.pt")["pickled"]
    assert (loaded["own"].x, loaded["named"], loaded["unimported"]) == (1, named, unimported)
    assert pickled.value["class"] == "test_objects.rebuild"
    assert CALLS == [] and "colorsys" not in sys.modules


CALLS = []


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


def test_shared_lists_and_parameters_as_keys_stay_the_live_ones(tmp_path):
    def parts(seed):
        model, log = small_model(seed), [seed]
        return {
            "model": model,
            "more": {"a": log, "b": log},
            "ema": {it: it + 1 for it in model.parameters()},
        }

    save_tracked(tmp_path, **parts(1))
    resume_tracked(tmp_path, **(live := parts(2)))
    assert live["more"]["a"] is live["more"]["b"] == [1]
    assert all(live["ema"][it].equal(it + 1) for it in live["model"].parameters())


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
        resume_tracked(tmp_path, holder=Holder(enum.IntEnum("Level", "LOW").LOW))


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


def test_objects_in_a_tracked_container_are_refilled_in_place(tmp_path):
    save_tracked(tmp_path, stats={"meter": Plain(seen=[1, 2], total=torch.tensor(3.0)), "fixed": Frozen(1)})
    seen, total, fixed = [], torch.tensor(0.0), Frozen(0)
    stats = {"meter": (meter := Plain(seen=seen, total=total, late=1)), "fixed": fixed}
    resume_tracked(tmp_path, stats=stats)
    assert stats["meter"] is meter and meter.seen is seen and meter.total is total
    assert vars(meter) == {"seen": [1, 2], "total": 3}
    assert (stats["fixed"], fixed) == (Frozen(1), Frozen(0))


def test_a_failed_pass_is_undone_in_objects_and_generators(tmp_path):
    meter, generator = Plain(samples=0), random.Random(0)

    def run(part):
        meter.samples += part.size
        meter.drawn = generator.random()
        if part.size > 2:
            raise torch.OutOfMemoryError

    with ckpt.Manager(tmp_path) as manager:
        manager.track(stats=[meter, generator])
        manager.run_micro_batches(manager.resume(), 4, run)
    expected = random.Random(0)
    assert vars(meter) == {"samples": 4, "drawn": [expected.random() for _ in range(2)][1]}


def test_modules_and_optimizers_in_a_container_go_through_their_state_dicts(tmp_path):
    def make(seed):
        model = small_model(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        return [model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)]

    first, second = make(0), make(1)
    train_steps(*first[:2])
    first[2].step()
    save_tracked(tmp_path, parts=first)
    train_steps(*first[:2])
    with pytest.raises(ckpt.Error, match=r"parts\.2 is a .*LambdaLR in the checkpoint; put one there"):
        resume_tracked(tmp_path, parts=second[:2])
    resume_tracked(tmp_path, parts=list(second))
    train_steps(*second[:2])
    assert_same([it.state_dict() for it in second], [it.state_dict() for it in first])


def test_a_scheduler_inside_another_keeps_the_live_optimizer(tmp_path):
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
        return {"optimizer": optimizer, "warmup": Holder(torch.optim.lr_scheduler.StepLR(optimizer, 2))}

    first, second = make(), make()
    first["warmup"].value.step()
    save_tracked(tmp_path, **first)
    resume_tracked(tmp_path, **second)
    second["warmup"].value.step()
    assert second["optimizer"].param_groups[0]["lr"] == 0.1
    with pytest.raises(ckpt.Error, match="refers to 'optimizer', which is not tracked"):
        resume_tracked(tmp_path, warmup=second["warmup"])


def test_what_cannot_be_stored_keeps_its_live_value(tmp_path):
    def make(count):
        inner = Plain(count=count, lock=threading.Lock())
        counts = defaultdict(lambda: 7, a=count)
        return {
            "count": count,
            "hooks": [count, lambda: count],
            "inner": inner,
            "counts": counts,
            "log": None,
        }

    with (tmp_path / "log").open("w") as log:
        saved = make(1) | {"log": log, "late": lambda: 0}
        save_tracked(tmp_path / "run", stats=saved, holder=Holder(saved))
    stats, holder = make(0), Holder(make(0))
    locks = [it["inner"].lock for it in (stats, holder.value)]
    resume_tracked(tmp_path / "run", stats=stats, holder=holder)
    for restored, lock in zip((stats, holder.value), locks, strict=True):
        assert (restored["count"], restored["hooks"][0], restored["hooks"][1]()) == (1, 1, 0)
        assert vars(restored["inner"]) == {"count": 1, "lock": lock}
        assert (restored["counts"]["a"], restored["counts"]["b"]) == (1, 7)
        assert restored["log"] is None and "late" not in restored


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
