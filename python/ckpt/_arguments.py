"""Converts the arguments of the public API to the types that the extension takes."""

import difflib
import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Literal, SupportsFloat, TypedDict

from ._types import Counts, Error, PathLike, Progress


class Retention(TypedDict, total=False):
    """The retention settings of ckpt.toml.

    A time is a number of seconds, a timedelta, or text such as "7d". A size is a number of bytes, or text
    such as "500G".
    """

    keep_last: int | None
    major_every: int | None
    keep_major: int | None
    keep_emergency: int | None
    keep_best: int | None
    best_metric: str | None
    best_mode: Literal["min", "max"] | None
    keep_within: float | timedelta | str | None
    keep_abandoned_for: float | timedelta | str | None
    max_bytes: float | str | None
    keep_spikes: int | None
    keep_local: int | None


def check_option_names(function: Callable[..., object], retention: Mapping[str, Any]) -> None:
    """Raises for a mistyped keyword of `function`, which Python has put among its retention settings."""
    parameters = inspect.signature(function).parameters.values()
    known = [it.name for it in parameters if it.kind is it.KEYWORD_ONLY] + list(Retention.__annotations__)
    for name, value in retention.items():
        if name not in known and value is not None:
            similar = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean '{similar[0]}'?" if similar else f"the options are {', '.join(known)}"
            raise Error("invalid_argument", f"there is no option '{name}'; {hint}")


def int_if_whole(number: Any) -> Any:
    """Accepts a float such as 1e4 as a count. Other values pass unchanged, and the core validates them."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def setting_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    """Formats retention settings as the text that the core parses. Settings that are None are left out."""

    def text_of(name: str, value: Any) -> str:
        if isinstance(value, timedelta):
            value = value.total_seconds()
        is_time = name in ("keep_within", "keep_abandoned_for") and not isinstance(value, str)
        return f"{int_if_whole(value)}{'s' if is_time else ''}"

    return {name: text_of(name, value) for name, value in settings.items() if value is not None}


def health_settings(health: Mapping[str, Any] | bool) -> dict[str, Any]:
    return dict(health) if isinstance(health, Mapping) else {"enabled": health}


def mirror_settings(mirror: PathLike | None, timeout_seconds: float | None) -> dict[str, Any]:
    """Returns the two options as the extension takes them, without those that are None."""
    if mirror is not None and not isinstance(mirror, str | bytes | os.PathLike):
        raise Error("invalid_argument", f"the option mirror must be a URL or a path, not {mirror!r}")
    settings = {"mirror": mirror and os.fsencode(mirror), "mirror_timeout_seconds": timeout_seconds}
    return {name: value for name, value in settings.items() if value not in (None, "")}


def counts_of(at: Progress) -> Counts:
    """Returns the fields of `at` as the tuple that the extension takes."""
    try:
        index = operator.index
        return (
            index(at.step),
            index(at.epoch),
            index(at.batch_index),
            index(at.samples),
            index(at.epoch_samples),
            at.world_size,
            at.rank,
        )
    except (AttributeError, TypeError):
        raise Error(
            "invalid_argument", f"`at` must be a ckpt.Progress whose counts are whole numbers, not {at!r}"
        ) from None


def number_of(name: str, value: SupportsFloat) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and getattr(value, "numel", lambda: 0)() == 1:
            raise  # The value is one number, so the error comes from its device and not from the caller.
        raise Error("invalid_argument", f"{name} must be one number: {error}") from None


def numbers_of(metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
    return {name: number_of(name, value) for name, value in metrics.items()}


def names_of(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
