"""The StorageReader of ckpt.dcp."""

import dataclasses
import io
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner

from . import _core
from ._checkpoint import ReadQueue, is_bookkeeping
from ._dcp_writer import completed_future
from ._encoding import tensors
from ._encoding.decode import Decoder
from ._encoding.nodes import entries_of
from ._store import Ref, Store
from ._types import Error, PathLike


def _with_meta_tensors(saved: Any) -> Any:
    """Replaces saved tensors with meta tensors, which take no memory.

    PyTorch can then flatten the tree into the same names that it will ask for when it loads.
    """
    if isinstance(saved, _core.SavedTensor):
        return torch.empty(saved.shape, dtype=tensors.dtype_named(saved.dtype), device="meta")
    if (entries := entries_of(saved)) is not None:
        return {key: _with_meta_tensors(it) for key, it in entries.items()}
    return [_with_meta_tensors(it) for it in saved] if isinstance(saved, list) else saved


def _node_at(saved: Any, path: tuple[Any, ...]) -> Any:
    for key in path:
        entries = entries_of(saved)
        saved = saved[key] if entries is None else entries[key if key in entries else int(key)]
    return saved


def _describe(value: Any) -> TensorStorageMetadata | BytesStorageMetadata:
    if not isinstance(value, torch.Tensor):
        return BytesStorageMetadata()
    whole = ChunkStorageMetadata(torch.Size([0] * value.dim()), value.shape)
    return TensorStorageMetadata(TensorProperties(value.dtype), value.shape, [whole])


class StorageReader(storage.StorageReader):
    """Makes `torch.distributed.checkpoint.load()` read a checkpoint of a run.

    Pass it as `storage_reader`. Any number of ranks can read a checkpoint, however many saved it, and it may
    also be one that a Manager saved. If the checkpoint is missing or damaged, the load fails, and does not
    fall back to an earlier one.

    Args:
        directory: The run's directory, or its mirror's URL.
        ref: `"latest"`, `"best"`, a step or an id.
    """

    def __init__(self, directory: PathLike, ref: Ref = "latest") -> None:
        self._directory, self._ref = directory, ref
        self._checkpoint: _core.Checkpoint | None = None
        self._saved: dict[str, Any] = {}

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        self._directory = checkpoint_id or self._directory

    def _open(self) -> _core.Checkpoint:
        if self._checkpoint is None:
            self._checkpoint = Store(self._directory)._core.open(str(self._ref))
        return self._checkpoint

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._checkpoint = None
        state = {name: it for name, it in self._open().state().items() if not is_bookkeeping(it)}
        flat, paths = flatten_state_dict(_with_meta_tensors(state))
        self._saved = {name: _node_at(state, path) for name, path in paths.items()}
        return Metadata({name: _describe(it) for name, it in flat.items()}, planner_data=paths)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=self._open().info().id)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(ids := sorted({it.storage_data for it in plans})) > 1:
            raise Error(
                "busy", f"the ranks found different checkpoints, {' and '.join(ids)}; name one by its id"
            )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        reads, filled = ReadQueue(self._open()), []
        # Only `reads` keeps the checkpoint open now, so it can be pruned once this call returns.
        self._checkpoint = None
        for item in plan.items:
            saved = self._saved[item.storage_index.fqn]
            if not isinstance(saved, _core.SavedTensor):
                own_reads = ReadQueue(reads.checkpoint)
                value, pickled = Decoder(own_reads).decode(saved), io.BytesIO()
                own_reads.wait()
                torch.save(value, pickled)  # The planner accepts other values only in this format.
                pickled.seek(0)
                planner.load_bytes(item, pickled)
                continue
            target = planner.resolve_tensor(item).detach()
            dtype = tensors.dtype_named(saved.dtype)
            is_direct = target.dtype == dtype and tensors.is_viewable(target)
            memory = target if is_direct else torch.empty(target.shape, dtype=dtype, device="cpu")
            view = tensors.view_of(memory)
            if saved.shape != tuple(memory.shape):
                view.set_shard(saved.shape, item.storage_offsets, 1, 0)
            reads.read_into(saved, view)
            if not is_direct:
                reads.wait()
                target.copy_(memory)
            filled.append((item, target))
        reads.wait()
        for item, target in filled:
            planner.commit_tensor(item, target)
        return completed_future(None)
