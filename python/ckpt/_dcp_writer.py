"""The StorageWriter of ckpt.dcp."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, SupportsFloat, Unpack

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from . import _core
from ._arguments import Retention, mirror_settings
from ._encoding import tensors
from ._encoding.encode import encode
from ._one_call import save_request
from ._types import Error, PathLike, Progress

# The saves in progress, by directory. If a save fails on another rank, finish() is never called. The next
# save to that directory finds the failed one here and abandons it, so that it does not block the store.
_open_saves: dict[str, _core.OpenSave] = {}


def completed_future(result: Any) -> torch.futures.Future[Any]:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return future


class StorageWriter(storage.StorageWriter):
    """Makes `torch.distributed.checkpoint.save()` or `async_save()` add a checkpoint to a run.

    Pass a new one as `storage_writer` for each save, on every rank. All ranks must see the same directory.
    The result is an ordinary checkpoint, and the run is then pruned by its policy. If a trainer has the run
    open, or `step` is below the latest checkpoint's step, the save fails.

    Args:
        directory: The run's directory. It is created if needed.
        step: The number of finished optimizer steps. The default is the latest checkpoint's step plus one.
        epoch: The epoch to go on with, counted from 0.
        batch_index: The batch of that epoch to go on with, counted from 0.
        loss: The loss to store.
        metrics: Other numbers to store, by name.
        major: If True, it is a major checkpoint, which is meant to stay.
        config: Your run's settings, to store in the checkpoint. It must hold no tensors.
        mirror: A directory or a URL such as `"s3://lab/gpt"` to copy the checkpoint to. The save waits for
            that. If the copy fails, it only warns, and the next save catches up.
        mirror_timeout_seconds: How long to wait for the mirror. The default is 600.
        **retention: Retention settings to write to the run's policy, such as `keep_last=3`. `ckpt.Manager`
            lists them.

    Raises:
        Error: With the code `invalid_argument` if `step`, `epoch` or `batch_index` is negative.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        step: int | None = None,
        epoch: int = 0,
        batch_index: int = 0,
        loss: SupportsFloat | None = None,
        metrics: Mapping[str, SupportsFloat] | None = None,
        major: bool = False,
        config: Any = None,
        mirror: PathLike | None = None,
        mirror_timeout_seconds: float | None = None,
        **retention: Unpack[Retention],
    ) -> None:
        if min(step or 0, epoch, batch_index) < 0:
            raise Error(
                "invalid_argument",
                f"step={step}, epoch={epoch} and batch_index={batch_index} must not be negative",
            )
        self._directory = str(_core.directory_to_write(os.fsencode(directory)))
        # To the core, a negative step means the one after the latest checkpoint's.
        at = Progress(-1 if step is None else step, epoch, batch_index)
        mirroring = mirror_settings(mirror, mirror_timeout_seconds)
        self._request = save_request(at, loss, metrics, major, config, retention, mirroring)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: PathLike) -> bool:
        return True

    def reset(self, checkpoint_id: PathLike | None = None) -> None:
        if checkpoint_id:
            self._directory = str(_core.directory_to_write(os.fsencode(checkpoint_id)))

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise Error(
                "unsupported", "libckpt commits all ranks' files together; save with use_collectives=True"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if earlier := _open_saves.pop(self._directory, None):
            earlier.give_up()
        save = _open_saves[self._directory] = _core.OpenSave(os.fsencode(self._directory), *self._request)
        return [dataclasses.replace(it, storage_data=(save.folder, rank)) for rank, it in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        shards, values = [], {}
        for item in plan.items:
            name = item.index.fqn
            if item.tensor_data is None:
                # resolve_data() would pickle the value, so it is looked up directly.
                if not isinstance(planner, DefaultSavePlanner):
                    raise Error(
                        "unsupported",
                        f"{name} is not a tensor, so it can be saved only with a DefaultSavePlanner",
                    )
                values[name] = encode(planner.lookup_object(item.index), name)
                continue
            view = encode(tensors.without_subclass(planner.resolve_data(item)), name)
            if not isinstance(view, _core.TensorView):
                raise Error("unsupported", f"{name} is {_core.describe(view)}, not a dense tensor")
            view.set_shard(item.tensor_data.size, item.tensor_data.chunk.offsets, 1, 0)
            shards.append((name, view))
        folder, rank = plan.storage_data
        rank_result = _core.write_rank(os.fsencode(folder), rank, shards, values)
        return completed_future([WriteResult(MetadataIndex(folder.name), 0, rank_result)])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        # The core needs the state's original nesting, with each leaf replaced by its flattened name.
        names: dict[str, Any] = {name: name for name in metadata.state_dict_metadata}
        paths = metadata.planner_data
        is_nested = isinstance(paths, dict) and names.keys() <= paths.keys()
        name_tree = unflatten_state_dict(names, paths) if is_nested else names
        _open_saves.pop(self._directory).commit(name_tree, [it[0].storage_data for it in results])
