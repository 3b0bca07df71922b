"""Saves and restores the random generators of Python, NumPy and PyTorch as text and bytes."""

import hashlib
import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def bytes_of(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def state_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8)


# One JSON string is much faster to pass to the core than the 625 numbers of a Mersenne Twister. It also holds
# integers of any size.
def json_of(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist, separators=(",", ":"))


def python_state_of(text: str) -> tuple[Any, ...]:
    version, words, gauss = json.loads(text)
    return version, tuple(words), gauss


def numpy_state_of(text: str) -> Any:
    return json.loads(text)


def accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """Returns a getter and a setter for the generator's state.

    The state holds no tensors. That of a torch.Generator is bytes, which is also how C++ stores it.
    """
    if isinstance(generator, torch.Generator):
        return lambda: bytes_of(generator.get_state()), lambda it: generator.set_state(state_tensor(it))
    if isinstance(generator, random.Random):
        return lambda: json_of(generator.getstate()), lambda it: generator.setstate(python_state_of(it))
    if isinstance(generator, np.random.RandomState):
        return lambda: json_of(generator.get_state(legacy=False)), lambda it: generator.set_state(
            numpy_state_of(it)
        )
    bits = generator.bit_generator
    return lambda: json_of(bits.state), lambda it: setattr(bits, "state", numpy_state_of(it))


GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def capture(devices: Sequence[torch.device] = ()) -> dict[str, Any]:
    """Returns the state of the global generators of the host and of `devices`."""
    return {
        "python": json_of(random.getstate()),
        "numpy": json_of(np.random.get_state(legacy=False)),
        "torch": bytes_of(torch.get_rng_state()),
        "cuda": [bytes_of(torch.cuda.get_rng_state(device)) for device in devices],
    }


class HostStates:
    """The states of the host's global generators. Unlike capture(), it is cheap enough for every batch.

    `own` are further generators, such as a dataset's.
    """

    def __init__(self, own: Sequence[Any] = ()) -> None:
        self.own = [accessors(it)[0]() for it in own]
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state(legacy=False)
        self._torch = bytes_of(torch.get_rng_state())

    def _numpy_key(self) -> list[Any]:
        return [it.tobytes() if isinstance(it, np.ndarray) else it for it in self._numpy["state"].values()]

    def drawn_since(self, earlier: "HostStates") -> set[str]:
        """Returns the names of the global generators that have moved."""
        moved = {
            "python": self._python != earlier._python,
            "numpy": self._numpy_key() != earlier._numpy_key(),
            "torch": self._torch != earlier._torch,
        }
        return {name for name, has_moved in moved.items() if has_moved}

    def capture(self) -> dict[str, Any]:
        states = {"python": json_of(self._python), "numpy": json_of(self._numpy), "torch": self._torch}
        return states | {"cuda": [], "own": self.own}


def restore(saved: dict[str, Any], devices: Sequence[torch.device] = ()) -> None:
    """Restores a capture(). Devices match by position, so that a run can move from cuda:0 to cuda:3."""
    random.setstate(python_state_of(saved["python"]))
    np.random.set_state(numpy_state_of(saved["numpy"]))
    torch.set_rng_state(state_tensor(saved["torch"]))
    for state, device in zip(saved["cuda"], devices, strict=False):
        torch.cuda.set_rng_state(state_tensor(state), device)


def reseed(salt: int, devices: Sequence[torch.device]) -> None:
    """Seeds each global generator from its own state, so ranks that drew alike still do, and no others."""

    def seed_from(state: str | bytes) -> int:
        return int.from_bytes(hashlib.sha256(repr((state, salt)).encode()).digest()[:4])

    now = capture(devices)
    random.seed(seed_from(now["python"]))
    np.random.seed(seed_from(now["numpy"]))
    torch.default_generator.manual_seed(seed_from(now["torch"]))
    for state, device in zip(now["cuda"], devices, strict=True):
        torch.cuda.set_rng_state(torch.Generator(device).manual_seed(seed_from(state)).get_state(), device)


@contextmanager
def preserved() -> Iterator[None]:
    """Restores the host's global generators when the block ends, whatever the block drew from them."""
    before = capture()
    try:
        yield
    finally:
        restore(before)
