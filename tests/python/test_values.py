import random
import sys
import threading

import pytest
import torch
from support import DEVICE, assert_same
from values import ARRAYS, PLAIN, TENSORS

import ckpt


def round_trip(directory, value):
    ckpt.save(directory, {"value": value}, step=1)
    return ckpt.load(directory)["value"]


@pytest.mark.parametrize("value", PLAIN + ARRAYS + TENSORS, ids=lambda it: type(it).__name__)
def test_a_value_comes_back_as_what_it_was(tmp_path, value):
    if isinstance(value, torch.Tensor) and not value.is_quantized:
        value = value.to(DEVICE)
    loaded = round_trip(tmp_path, value)
    assert type(loaded) is type(value)
    assert_same(loaded, value)
    for attribute in ("maxlen", "default_factory"):
        assert getattr(loaded, attribute, None) == getattr(value, attribute, None)


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(PLAIN + ARRAYS + TENSORS)
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(4))]
    keys = rng.sample(["a", "b.c", "", 0, -7, (1, "x"), 2.5], len(children))
    return rng.choice([children, tuple(children), dict(zip(keys, children, strict=True))])


def test_random_trees_come_back_whole(tmp_path):
    trees = [random_tree(random.Random(seed), 4) for seed in range(200)]
    assert_same(round_trip(tmp_path, trees), trees)


def test_tied_tensors_are_stored_once_and_come_back_tied(tmp_path):
    weights = torch.randn(100, 100)
    loaded = round_trip(tmp_path, [weights, weights.detach(), weights[:50]])
    assert loaded[0] is loaded[1]
    assert_same(loaded[2], weights[:50])
    assert ckpt.Store(tmp_path).find(1).tensor_bytes == 150 * 100 * 4


def containing_itself():
    loop = []
    loop += [loop, loop]
    return loop


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda: 0, "the function <lambda>"),
        (threading.Lock(), "lock"),
        (threading.Event(), "running process"),
        (sys.__stdout__, "TextIOWrapper"),
        ((it for it in "ab"), "generator"),
        (torch.empty(2, device="meta"), "meta"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), "NestedTensor"),
        (containing_itself(), "contains itself"),
        (nested(200), "nested over"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_cannot_be_stored_is_replaced_by_the_reason(tmp_path, value, cause):
    before, lost, after = round_trip(tmp_path, [0, value, torch.ones(2)])
    while isinstance(lost, list):
        lost = lost[0]
    assert lost.tag == "ckpt.missing" and cause in lost.value
    assert_same([before, after], [0, torch.ones(2)])


@pytest.mark.parametrize(
    "forged",
    [
        ckpt.Tagged("numpy.ndarray", ("|O", (1,), b"\x01" * 8)),
        ckpt.Tagged("numpy.ndarray", ("<f8", (1000,), b"")),
        ckpt.Tagged("python.defaultdict", ("eval", {})),
        ckpt.Tagged("python.bytearray", 10**12),
        ckpt.Tagged("torch.dtype", "load"),
        ckpt.Tagged("torch.constant", "load"),
        ckpt.Tagged("torch.Tensor", {"data": torch.ones(2, 2), "stride": (1, 1)}),
        ckpt.Tagged("numpy.scalars", ("|O", [1])),
        ckpt.Tagged(
            "torch.sparse_coo",
            {"shape": (2,), "indices": torch.tensor([[7]]), "values": torch.ones(1), "coalesced": True},
        ),
    ],
    ids=lambda it: it.tag,
)
def test_a_tag_with_the_wrong_contents_is_an_error(tmp_path, forged):
    with pytest.raises(ckpt.Error) as refusal:
        round_trip(tmp_path, forged)
    assert refusal.value.code == "unsupported"
