"""The state adapter for optimizers whose state is dealt out to the ranks: ZeRO, and any optimizer of FSDP1.

Each rank saves what it holds, and the core joins that into the state_dict() of an ordinary optimizer over the
original parameters. So nothing is gathered, and a resume may have any number of ranks, or no sharding at all.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import _core
from .._distributed import flat_shards
from .._distributed.flat_shards import Span
from .._encoding import tensors
from .._encoding.decode import Decoder
from .._encoding.encode import encode
from .._encoding.nodes import entries_of
from .._types import Error, Tagged
from .base import Undo, tensors_in
from .fsdp import FsdpModuleState, boxes_in, capture_span, restore_span
from .optimizers import OptimizerState, load_exactly

_PARTIAL_TAG = "ckpt.partial"  # libckpt/src/pipeline/scattered.hpp describes it.


def _is_zero(optimizer: Any) -> bool:
    module = sys.modules.get("torch.distributed.optim")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def is_sharded_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    parameters = (it for group in optimizer.param_groups for it in group["params"])
    return _is_zero(optimizer) or any(map(flat_shards.is_flattened, parameters))


class _Member(NamedTuple):
    """One original parameter of the optimizer."""

    whole: torch.Tensor  # The parameter, or its stand-in.
    holder: torch.Tensor  # The optimizer keeps its state under this key. FSDP may put several under one.
    span: Span | None = None
    offset: int = 0  # Where the span begins in the holder.


class _WholeOptimizer:
    """Presents the groups as they would be without sharding, for OptimizerState to match and load."""

    def __init__(self, optimizer: Any, modules: list[Any]) -> None:
        self.optimizer = optimizer
        self.defaults = optimizer.defaults
        self.state: dict[Any, Any] = {}
        self._modules = modules

    def _spans(self) -> dict[int, list[Span]]:
        spans: dict[int, list[Span]] = {}
        for module in self._modules:
            for it in module.spans if isinstance(module, FsdpModuleState) else ():
                spans.setdefault(id(it.handle.flat_param if it.original is None else it.original), []).append(
                    it
                )
        return spans

    def members(self) -> list[list[_Member]]:
        spans = self._spans()

        def members_of(holder: torch.Tensor) -> Iterator[_Member]:
            if not flat_shards.is_flattened(holder):
                yield _Member(holder, holder)
            elif id(holder) not in spans:
                raise Error(
                    "invalid_state",
                    "the optimizer's parameters belong to FSDP; track the wrapped model too",
                )
            for it in spans.get(id(holder), ()):
                yield _Member(it.whole, holder, it, it.offset if it.original is None else 0)

        groups = self.optimizer.param_groups
        return [[it for holder in group["params"] for it in members_of(holder)] for group in groups]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [
            {**group, "params": [it.whole for it in members]}
            for group, members in zip(self.optimizer.param_groups, self.members(), strict=True)
        ]

    def add_param_group(self, group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(group)

    def state_dict(self) -> dict[str, Any]:
        groups, count = self.param_groups, 0
        for group in groups:
            group["params"] = list(range(count, count := count + len(group["params"])))
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for live, saved in zip(self.optimizer.param_groups, state["param_groups"], strict=True):
            live.update({key: it for key, it in saved.items() if key not in ("params", "param_names")})


class ShardedOptimizerState(OptimizerState):
    holds_local_shards = True

    def __init__(self, optimizer: Any, modules: list[Any]) -> None:
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise Error(
                "unsupported",
                "a ZeroRedundancyOptimizer with overlap_with_ddp can't be tracked, because it has no state "
                "to load into before its first steps",
            )
        whole: Any = _WholeOptimizer(optimizer, modules)
        super().__init__(whole, modules, overlap=False)
        self._optimizer = optimizer
        self._local = optimizer.optim if _is_zero(optimizer) else optimizer

    def _members(self) -> list[_Member]:
        return [it for group in self.owner.members() for it in group]

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return tensors_in(self._local.state)

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(it for group in self._local.param_groups for it in group["params"])

    def capture(self) -> Any:
        captured = super().capture()
        for number, member in enumerate(self._members()):
            if state := self._local.state.get(member.holder):
                captured["state"][number] = {
                    key: _capture_entry(f"state.{number}.{key}", member, it) for key, it in state.items()
                }
        return Tagged(_PARTIAL_TAG, captured) if dist.get_world_size() > 1 else captured

    def check(self, saved: Any, check: _core.Check) -> None:
        super().check(_without_tag(saved), check)

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        saved = entries_of(_without_tag(saved)) or {}
        super().restore({**saved, "state": {}}, loader)
        numbers = [
            it for group in self._match(saved["param_groups"], lambda _path, _what: None) for it in group
        ]
        holders = [it for group in self._local.param_groups for it in group["params"]]
        positions = {id(it): position for position, it in enumerate(holders)}
        states: dict[int, dict[Any, Any]] = {}
        for number, member in zip(numbers, self._members(), strict=True):
            entries = entries_of(saved["state"].get(number))
            if entries and id(member.holder) in positions and _has_elements_here(member):
                _restore_entries(entries, member, states.setdefault(positions[id(member.holder)], {}), loader)
        loader.wait()
        groups = [
            {**local, **{key: it for key, it in options.items() if key != "params"}}
            for local, options in zip(
                self._local.state_dict()["param_groups"], self._optimizer.param_groups, strict=True
            )
        ]
        load_exactly(self._local, {"state": states, "param_groups": groups}, dict(enumerate(holders)))

    def mark(self) -> Undo:
        return lambda: self._optimizer.zero_grad(set_to_none=True)


def _without_tag(saved: Any) -> Any:
    """The tuner restores a rank's own capture, which has not been joined."""
    return saved.value if isinstance(saved, Tagged) and saved.tag == _PARTIAL_TAG else saved


def _holder_size(member: _Member, span: Span) -> int:
    return span.shard.numel() if span.original is None else span.stop - span.start


def _has_elements_here(member: _Member) -> bool:
    return member.span is None or _holder_size(member, member.span) > 0


def _capture_entry(name: str, member: _Member, value: Any) -> Any:
    if member.span is None or not isinstance(value, torch.Tensor) or not value.ndim:
        return encode(value, name)
    if value.numel() != _holder_size(member, member.span) or not tensors.is_viewable(value):
        raise Error(
            "unsupported",
            f"{name} is not a plain tensor with one number for each element of its parameter, so its FSDP1 "
            "shards can't be joined; use fully_shard, or another optimizer",
        )
    return capture_span(name, member.span, value, member.offset)


def _restore_entries(
    saved: dict[Any, Any], member: _Member, state: dict[Any, Any], loader: _core.Loader
) -> None:
    """Adds one member's state to that of its holder."""
    span = member.span
    for key, value in saved.items():
        boxes = boxes_in(value)
        has_shape = isinstance(value, _core.SavedTensor) and value.shape == tuple(member.whole.shape)
        if span is None or (boxes is None and not (has_shape and key != "step")):
            state[key] = Decoder(loader).decode(value, member.holder if has_shape and value.shape else None)
            continue
        if key not in state:
            example = boxes[0] if boxes else value
            dtype = span.shard.dtype if boxes == [] else tensors.dtype_named(example.dtype)
            is_whole = span.original is not None and not span.handle.uses_sharded_strategy
            like = member.whole if is_whole else torch.empty(_holder_size(member, span), device="meta")
            state[key] = torch.zeros_like(like, dtype=dtype, device=span.shard.device)
        restore_span(value, span, state[key], member.offset, loader)
