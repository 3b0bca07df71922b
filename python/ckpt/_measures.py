from typing import Any

from ._arguments import number_of


class Measures:
    """A step's loss and metrics. Reading one from a GPU waits for the GPU, so that is left to a save."""

    __slots__ = ("_on_device", "_values")

    # This runs at every step, and each call into PyTorch costs as much as all the rest.
    def __init__(self, loss: Any, metrics: dict[str, Any]) -> None:
        self._values = {"loss": loss, **metrics}
        self._on_device: dict[str, int | None] = {}  # the version of each tensor
        for name, value in self._values.items():
            if value is None or type(value) is float:
                continue
            if getattr(value, "is_cpu", True) or value.shape.numel() != 1:
                self._values[name] = number_of(name, value)
                continue
            self._values[name] = value.detach()
            try:
                self._on_device[name] = value._version
            except RuntimeError:  # made in inference mode
                self._on_device[name] = None

    def __call__(self) -> tuple[float | None, dict[str, float]]:
        numbers = {}
        for name, value in self._values.items():
            version = self._on_device.get(name)
            if value is not None and (version is None or value._version == version):  # else overwritten since
                numbers[name] = number_of(name, value)
        return numbers.pop("loss", None), numbers
