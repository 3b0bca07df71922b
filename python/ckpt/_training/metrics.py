"""Holds a step's loss and metrics until the core asks for them."""

from typing import Any

from .._arguments import number_of


class StepMetrics:
    """A step's loss and metrics. Calling the object returns them as floats.

    Reading a value from a GPU waits for the GPU, so such values are not read until that call.
    """

    __slots__ = ("_values",)

    # This runs at every step. It avoids calls into PyTorch, since each costs as much as the rest together.
    def __init__(self, loss: Any, metrics: dict[str, Any]) -> None:
        self._values = {"loss": loss, **metrics}
        for name, value in self._values.items():
            if value is None or type(value) is float:
                continue
            if getattr(value, "is_cpu", True) or value.shape.numel() != 1:
                self._values[name] = number_of(name, value)
                continue
            try:
                # The value is cloned because a CUDA graph writes every step's result to the same memory.
                self._values[name] = value.detach().clone()
            except RuntimeError:  # The device has no memory for the clone, so read the value now.
                self._values[name] = number_of(name, value)

    def __call__(self) -> tuple[float | None, dict[str, float]]:
        numbers = {name: number_of(name, it) for name, it in self._values.items() if it is not None}
        return numbers.pop("loss", None), numbers
