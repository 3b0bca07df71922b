"""Implements the core's Ranks interface (ckpt/ranks.hpp) on top of c10d's key-value store.

It never runs a collective, so it can't disturb the order of the trainer's collectives.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .. import _core
from .._types import Error, PathLike


class StoreRanks:
    def __init__(self, rank: int, world_size: int, connect: Callable[[], Any]) -> None:
        self._rank, self._world_size, self._connect = rank, world_size, connect

    @functools.cached_property
    def _store(self) -> Any:
        return self._connect()

    def _call_store(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except (RuntimeError, OSError, ValueError) as error:
            raise Error("rank_lost", str(error)) from None

    def rank(self) -> int:
        return self._rank

    def world_size(self) -> int:
        return self._world_size

    def set(self, key: str, value: bytes) -> None:
        self._call_store("set", key, value)

    # The store's get() blocks until the key exists, and the core must not wait here. So check first.
    def get(self, key: str) -> bytes | None:
        return bytes(self._call_store("get", key)) if self._call_store("check", [key]) else None

    def erase(self, key: str) -> None:
        self._call_store("delete_key", key)

    def collectives(self) -> int:
        """Returns how many collectives this rank has begun in the default group, or 0 if that is unknown."""
        group: Any = dist.group.WORLD
        try:
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # There is no group, or its backend does not count them.
            return 0


def _connect_by_environment() -> Any:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            "WORLD_SIZE is set, but MASTER_ADDR or MASTER_PORT is not; start the job with torchrun"
        )
    is_server = int(os.environ["RANK"]) == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store: Any = vars(dist)["TCPStore"]  # This name is missing where PyTorch was built without c10d.
    return store(*address, is_master=is_server, wait_for_workers=False, multi_tenant=True)


def _separate_connection(store: Any) -> Any:
    """Returns a new connection to `store`, so that the trainer's requests never wait behind ours."""
    if hasattr(store, "clone"):
        return store.clone()
    # PyTorch has clone() from version 2.8.
    inner = store
    while isinstance(inner, vars(dist)["PrefixStore"]):
        inner = inner.underlying_store
    tcp_store = vars(dist)["TCPStore"]
    if not isinstance(inner, tcp_store):
        return store
    return tcp_store(inner.host, inner.port, wait_for_workers=False)


def ranks_of_job(directory: PathLike, timeout_seconds: float | None) -> StoreRanks | None:
    """Returns the ranks of the default process group, or else those that the launcher's variables describe.

    Returns None if there is neither. Tasks of srun find each other in `directory`.
    """
    if not dist.is_available():
        return None
    if dist.is_initialized():
        get_store: Callable[[], Any] = dist.distributed_c10d._get_default_store
        connect = functools.partial(_separate_connection, get_store())
        return StoreRanks(dist.get_rank(), dist.get_world_size(), connect)
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        os.environ.update(_core.join_srun_tasks(os.fsencode(directory), timeout_seconds))
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (
        StoreRanks(int(rank), int(size), _connect_by_environment)
        if rank.isdigit() and size.isdigit()
        else None
    )
