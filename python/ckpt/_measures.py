from collections.abc import Mapping
from typing import Any

from ._arguments import number_of


def _is_on_device(value: Any) -> bool:
    return not getattr(value, "is_cpu", True) and value.numel() == 1 and not value.is_inference()


class Measures:
    """A step's loss and metrics. Reading one from a GPU waits for the GPU, so that is left to a save."""

    __slots__ = ("_known", "_on_device")

    def __init__(self, loss: Any, metrics: Mapping[str, Any]) -> None:
        self._known: dict[str, float] = {}
        self._on_device: dict[str, tuple[Any, int]] = {}
        for name, value in (("loss", loss), *metrics.items()):
            if _is_on_device(value):
                self._on_device[name] = (value.detach(), value._version)
            elif value is not None:
                self._known[name] = number_of(name, value)

    def __call__(self) -> tuple[float | None, dict[str, float]]:
        numbers = dict(self._known)
        for name, (tensor, version) in self._on_device.items():
            if tensor._version == version:  # else it was overwritten since, as by zero_()
                numbers[name] = number_of(name, tensor)
        return numbers.pop("loss", None), numbers
