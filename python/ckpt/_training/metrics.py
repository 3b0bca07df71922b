from typing import Any

from .._arguments import number_of


class Measures:
    """A step's loss and metrics. Reading one from a GPU waits for the GPU, so that is left for later."""

    __slots__ = ("_values",)

    # This runs at every step, and each call into PyTorch costs as much as all the rest.
    def __init__(self, loss: Any, metrics: dict[str, Any]) -> None:
        self._values = {"loss": loss, **metrics}
        for name, value in self._values.items():
            if value is None or type(value) is float:
                continue
            if getattr(value, "is_cpu", True) or value.shape.numel() != 1:
                self._values[name] = number_of(name, value)
                continue
            try:
                self._values[name] = value.detach().clone()  # a CUDA graph writes each step's to one place
            except RuntimeError:  # the device is full
                self._values[name] = number_of(name, value)

    def __call__(self) -> tuple[float | None, dict[str, float]]:
        numbers = {name: number_of(name, it) for name, it in self._values.items() if it is not None}
        return numbers.pop("loss", None), numbers
