"""ckpt.Checkpoint, which reads the state of one open checkpoint."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Self

from . import _core
from ._arguments import names_of
from ._encoding.decode import Decoder, decode_without_tensors
from ._encoding.nodes import entries_of
from ._encoding.scope import Scope
from ._types import CheckpointInfo, Error, Tagged


class ReadQueue:
    """Collects tensor reads, so that the core can run them in parallel in wait()."""

    def __init__(self, checkpoint: _core.Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._queue: list[tuple[_core.SavedTensor, _core.TensorView]] = []

    def read_into(self, saved: _core.SavedTensor, target: _core.TensorView, /) -> None:
        self._queue.append((saved, target))

    def wait(self) -> None:
        queue, self._queue = self._queue, []
        self.checkpoint.read_into(queue)


def _select(entries: dict[Any, Any], prefix: str, only: list[str], used: set[str]) -> dict[Any, Any]:
    """Returns the entries under the dotted paths in `only`, and adds the paths that matched to `used`."""
    selected = {}
    for key, value in entries.items():
        path = f"{prefix}{key}"
        covering = [
            it for it in only if f"{path}.".startswith(f"{it}.") or fnmatchcase(f"{path}.", f"{it}.*")
        ]
        used.update(covering)
        deeper = [it for it in only if it.startswith(f"{path}.") or any(sign in it for sign in "*?[")]
        inner = _select(entries_of(value) or {}, f"{path}.", deeper, used) if deeper else {}
        if covering or inner:
            selected[key] = value if covering else inner
    return selected


def is_bookkeeping(value: Any) -> bool:
    """Whether this top-level entry was added by libckpt, such as the random state, and not by the user."""
    return isinstance(value, Tagged) and value.tag in (
        "python.rng",
        "libtorch.rng",
        "ckpt.imported",
        "ckpt.ranks",
        "ckpt.pretrained",
    )


class Checkpoint:
    """An open checkpoint, from `Store.open()` or `Store.follow()`.

    No prune deletes it until you close it, unless it is in a mirror or was written by another tool. Use it in
    a `with` block, or call `close()`.

    Attributes:
        info: Its step, loss, metrics and so on.
        config: The `config` that it was saved with, or None.
    """

    def __init__(self, core: _core.Checkpoint) -> None:
        self._core: _core.Checkpoint | None = core
        self.info: CheckpointInfo = core.info()
        self.config: Any = decode_without_tensors(core.config())

    def load(self, only: str | Iterable[str] | None = None) -> dict[str, Any]:
        """Reads the checkpoint's state onto the CPU.

        It runs no code from the checkpoint. An object of your own class comes back as a `Tagged` value,
        unless you have passed that class to `torch.serialization.add_safe_globals()`.

        Args:
            only: The parts to read, such as `"model"`. Each may also be a dotted path such as `"model.head"`,
                or a pattern such as `"*.lora_*"`. Nothing else is read. The default is all parts, without
                those that libckpt adds, such as the random state.

        Returns:
            The parts by name. A model or an optimizer is its `state_dict()`.

        Raises:
            Error: With the code `not_found` if a name in `only` matches nothing, `damaged` if a checksum is
                wrong, and `invalid_state` if the checkpoint has been closed.
        """
        if self._core is None:
            raise Error(
                "invalid_state", f"the checkpoint {self.info.id} is closed; open it again to load from it"
            )
        state = self._core.state()
        if only is None:
            chosen = {key: value for key, value in state.items() if not is_bookkeeping(value)}
        else:
            names, used = names_of(only), set[str]()
            chosen = _select(state, "", names, used)
            if missing := [name for name in names if name not in used]:
                parts = ", ".join(repr(key) for key in list(state)[:20])
                raise Error("not_found", f"{self.info.id} has no {missing[0]!r}; it has {parts}")
        reads = ReadQueue(self._core)
        loaded: dict[str, Any] = Decoder(reads, Scope(saved=state)).decode(chosen)
        reads.wait()
        return loaded

    def close(self) -> None:
        """Lets the checkpoint be pruned again. What you have loaded stays valid."""
        self._core = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
