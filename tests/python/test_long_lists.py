import json
import random
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import torch
from support import (
    HERE,
    assert_same,
    ckpt_json,
    resume_tracked,
    run_ckpt,
    run_python,
    run_script,
    save_tracked,
)

import ckpt

COUNT = 10_000
rng = random.Random(0)
SCALARS = [
    0,
    -(2**63),
    2**63 - 1,
    1.0,
    -0.0,
    float("nan"),
    True,
    None,
    "é\udc80",
    b"\0",
    (),
    [1],
    {1: 2, "1": 3},
]
LONG = {
    "indices": rng.sample(range(COUNT), COUNT),
    "tuple": tuple(it / 7 for it in range(COUNT)),
    "mixed": rng.choices(SCALARS, k=COUNT),
    "batches": [list(range(it, it + 100)) for it in range(100)],
    "set": set(range(COUNT)),
    "deque": deque(range(COUNT), COUNT),
    "dict": {str(it): it for it in range(COUNT)},
    "pairs as keys": {(it, 1): it for it in range(COUNT)},
    "ordered": OrderedDict.fromkeys(range(COUNT)),
    "counter": Counter(range(COUNT)),
    "numpy integers": list(np.arange(COUNT, dtype=np.int32)),
    "numpy floats": list(np.linspace(0, 1, COUNT, dtype=np.float32)),
}


@pytest.mark.parametrize("name", LONG)
def test_a_long_container_is_packed_and_keeps_its_types(tmp_path, name):
    value = LONG[name]
    tracked = {} if isinstance(value, tuple) else {"whole": value}
    save_tracked(tmp_path, stats={"value": value}, **tracked)
    index = next(tmp_path.glob("*/*.index")).read_bytes()
    assert index.count(b"ckpt.packed") == 1 + len(tracked)
    stats, tracked = {}, {name: type(it)() for name, it in tracked.items()}
    resume_tracked(tmp_path, stats=stats, **tracked)
    for restored in (stats["value"], *tracked.values()):
        assert type(restored) is type(value)
        assert_same(restored, value)


@pytest.mark.parametrize(
    "odd", [2**64, np.float32(1), torch.ones(1), {0.5: 1}], ids=lambda it: type(it).__name__
)
def test_one_value_that_is_not_plain_keeps_its_type_too(tmp_path, odd):
    ckpt.save(tmp_path, {"value": [*range(COUNT), odd]}, step=1)
    assert_same(ckpt.load(tmp_path)["value"], [*range(COUNT), odd])


def test_an_optimizer_with_very_many_parameters_is_still_matched(tmp_path):
    def make(rate):
        return torch.optim.SGD([{"params": torch.zeros(COUNT, 1).unbind()}], rate)

    save_tracked(tmp_path, optimizer=make(0.5))
    resume_tracked(tmp_path, optimizer=(optimizer := make(0.1)))
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_other_readers_see_the_list(tmp_path):
    order, run = LONG["indices"], tmp_path / "run"
    first = ckpt.save(run, {"order": order, "seen": set(order)}, step=1, config={"order": order})
    second = ckpt.save(run, {"order": [*order[:-1], -1], "seen": set(order)}, step=2)
    assert ckpt_json("inspect", run, 1)["state"]["order"] == order
    assert (
        json.loads(run_python(HERE.parent / "format/read_checkpoint.py", first.path)[0])["state"]["order"]
        == order
    )
    assert f"order.{COUNT - 1}" in run_ckpt("diff", first.path, second.path, expect=5).stdout
    run_ckpt("export", first.path, "-o", tmp_path / "out.pt")
    exported = torch.load(tmp_path / "out.pt")
    assert (exported["order"], exported["seen"]) == (order, set(order))


@pytest.mark.parametrize(
    "packed", [b"", b"\x07\xff\xff\xff\x7f", b"\x07\x01" * 200, b"\x0b\x00", b"\x09\x01\x07\x00\x00"]
)
def test_a_malformed_packed_node_is_an_error(tmp_path, packed):
    ckpt.save(tmp_path, {"value": ckpt.Tagged("ckpt.packed", packed)}, step=1)
    with pytest.raises(ckpt.Error) as refusal:
        ckpt.load(tmp_path)
    assert refusal.value.code in ("damaged", "unsupported")


@pytest.mark.slow
def test_nine_million_values_take_little_memory_whether_or_not_they_can_be_packed(tmp_path):
    script = """
        import ckpt, re, sys
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        state = {"order": list(range(9_000_000)), "odd": {"kept": 1, "values": [1j] * 9_000_000}}
        before = peak()
        ckpt.save(sys.argv[1], state, step=1)
        print(peak() - before)
        loaded = ckpt.load(sys.argv[1])
        assert loaded["order"] == state["order"] and loaded["odd"]["kept"] == 1
        assert "more than 7900000 values" in loaded["odd"]["values"].value
    """
    assert int(run_script(script, tmp_path)[0]) < 400
