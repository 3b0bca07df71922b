"""Stores the objects of well-known libraries whose attributes are hidden, or are more than their state."""

import ast
import itertools
import json
import logging
import re
import sys
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .forms import exactly, plain


class Special(NamedTuple):
    """Gets an object's state, makes an object from its class and state, and sets a live object's state."""

    get: Callable[[Any], Any]
    make: Callable[[Any, Any], Any]
    set: Callable[[Any, Any], object] | None = None
    # This is given a state from a file, and returns it if its form is right.
    check: Callable[[Any], Any] = plain


BIT_GENERATORS = {
    it.__name__: it
    for it in (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
}


# A generator's state is text and not arrays, so that it may differ between ranks as any plain value may.
def _text_of(state: Any) -> str:
    return json.dumps(state, default=lambda it: it.tolist(), separators=(",", ":"))


def _state_of_bits(bits: Any) -> str:
    if type(bits) not in BIT_GENERATORS.values():
        raise TypeError(f"its {type(bits).__name__} is not one of NumPy's own")
    # The seed sequence decides what spawn() gives next.
    return _text_of({"bits": bits.state, "seed": getattr(bits.seed_seq, "state", None)})


def _make_bits(text: str) -> Any:
    state = json.loads(text)
    seed = np.random.SeedSequence(**state["seed"]) if state["seed"] else 0
    bits = BIT_GENERATORS[state["bits"]["bit_generator"]](seed)
    bits.state = state["bits"]
    return bits


def _set_bits(bits: Any, text: str) -> None:
    saved = _make_bits(text)
    bits.__setstate__(saved.__getstate__())


def _make_random_state(kind: Any, text: str) -> Any:
    state = json.loads(text)
    generator = kind(BIT_GENERATORS[state["bit_generator"]](0))
    generator.set_state(state)
    return generator


def _set_torch_generator(generator: Any, state: tuple[str, bytes]) -> Any:
    from .._data.rng import state_tensor

    return generator.set_state(state_tensor(state[1]))


def plain_omegaconf(node: Any) -> Any:
    """Returns an OmegaConf container as dicts and lists. What can't be resolved stays as it was written."""
    omegaconf = sys.modules["omegaconf"].OmegaConf
    written = omegaconf.to_container(node, resolve=False)

    def item(key: Any) -> Any:
        try:
            value = node[key]
        except sys.modules["omegaconf.errors"].OmegaConfBaseException:
            return written[key]
        return plain_omegaconf(value) if omegaconf.is_config(value) else value

    if isinstance(written, dict):
        return {key: item(key) for key in written}
    return type(written)(map(item, range(len(written)))) if isinstance(written, list | tuple) else written


def _escaped(content: Any) -> Any:
    """Escapes interpolations, because OmegaConf would call the resolver that a text from a file names."""
    if isinstance(content, dict):
        return {key: _escaped(it) for key, it in dict.items(content)}
    if type(content) in (list, tuple):
        return type(content)(map(_escaped, content))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", content) if isinstance(content, str) else content


def _state_of_omegaconf(node: Any) -> dict[str, Any]:
    flags = {name: node._get_flag(name) for name in ("struct", "readonly", "allow_objects")}
    return {"content": plain_omegaconf(node), "flags": {name: it for name, it in flags.items() if it}}


def _check_omegaconf(state: Any) -> Any:
    plain(exactly(state, dict)["flags"])
    return state


def _update_omegaconf(node: Any, content: Any, is_last_pass: bool) -> None:
    """Sets only what differs, so that the config keeps its interpolations and its schema."""
    omegaconf, live = sys.modules["omegaconf"], plain_omegaconf(node)
    if live == content:
        return
    with omegaconf.flag_override(node, ["struct", "readonly"], False):
        if type(live) is not dict or type(content) is not dict:
            node._set_value(_escaped(content))
            return
        for key in live.keys() - content.keys():
            del node[key]
        for key, value in content.items():
            if key in live and live[key] == value:
                continue
            child = node._get_node(key) if key in live else None
            # An interpolation may come right once the values that it refers to have. One with a resolver,
            # such as ${oc.env:RANK}, is meant to differ between starts.
            if child is not None and child._is_interpolation():
                if is_last_pass and not re.search(r"\$\{[\w.]+:", child._value()):
                    node[key] = _escaped(value)
            elif omegaconf.OmegaConf.is_dict(child) and type(value) is dict:
                _update_omegaconf(child, value, is_last_pass)
            else:
                node[key] = _escaped(value)


def _set_omegaconf(node: Any, state: dict[str, Any]) -> None:
    for is_last_pass in (False, True):
        _update_omegaconf(node, state["content"], is_last_pass)


def _state_of_iterator(iterator: Any) -> tuple[Any, int]:
    _, (sequence,), *rest = iterator.__reduce__()
    return sequence, rest[0] or 0 if rest else 0


def _make_iterator(_kind: Any, state: tuple[Any, int]) -> Any:
    if type(state[0]) not in (list, tuple, range):
        raise TypeError("it holds no sequence")
    iterator = iter(state[0])
    iterator.__setstate__(state[1])
    return iterator


def _key_of_zone(zone: zoneinfo.ZoneInfo) -> str:
    if zone.key is None:
        raise TypeError("it was read from a file, and has no name")
    return zone.key


def is_omegaconf(kind: type) -> bool:
    module = sys.modules.get("omegaconf")
    return module is not None and issubclass(kind, module.Container)


_OMEGACONF = Special(
    _state_of_omegaconf,
    lambda kind, state: kind(_escaped(state["content"]), flags=state["flags"]),
    _set_omegaconf,
    _check_omegaconf,
)
_TORCH_GENERATOR = Special(
    lambda it: (str(it.device), it.get_state().numpy().tobytes()),
    lambda kind, state: _set_torch_generator(kind(state[0]), state),
    _set_torch_generator,
)

# These classes are rebuilt without being allowed.
SPECIAL: dict[type, Special] = {
    **dict.fromkeys(
        BIT_GENERATORS.values(), Special(_state_of_bits, lambda _, it: _make_bits(it), _set_bits)
    ),
    np.random.Generator: Special(
        lambda it: _state_of_bits(it.bit_generator),
        lambda kind, text: kind(_make_bits(text)),
        lambda it, text: _set_bits(it.bit_generator, text),
    ),
    np.random.RandomState: Special(
        lambda it: _text_of(it.get_state(legacy=False)),
        _make_random_state,
        lambda it, text: it.set_state(json.loads(text)),
    ),
    np.random.SeedSequence: Special(lambda it: _text_of(it.state), lambda kind, it: kind(**json.loads(it))),
    **dict.fromkeys(
        (type(iter([])), type(iter(())), type(iter(range(0)))),
        Special(_state_of_iterator, _make_iterator, check=lambda it: exactly(it, tuple)),
    ),
    # Only its text shows where a count stands, without moving it.
    itertools.count: Special(
        lambda it: ast.literal_eval(f"[{repr(it)[len('count(') : -1]}]"), lambda kind, it: kind(*it)
    ),
    zoneinfo.ZoneInfo: Special(_key_of_zone, lambda kind, it: kind(it)),
    type(...): Special(lambda _: None, lambda kind, _: kind()),
    re.Pattern: Special(lambda it: (it.pattern, it.flags), lambda _, it: re.compile(*it)),
    **dict.fromkeys(
        (logging.Logger, logging.RootLogger), Special(lambda it: it.name, lambda _, it: logging.getLogger(it))
    ),
}


def special_for(kind: type) -> Special | None:
    torch = sys.modules.get("torch")
    if torch and kind is torch.Generator:
        return _TORCH_GENERATOR
    return _OMEGACONF if is_omegaconf(kind) else SPECIAL.get(kind)
