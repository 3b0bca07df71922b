"""The core's Ranks, over c10d's store. No collective is ever used, so the trainer's stay as they are."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._types import Error


class StoreRanks:
    def __init__(self, rank: int, world_size: int, connect: Callable[[], Any]) -> None:
        self._rank, self._world_size, self._connect = rank, world_size, connect

    @functools.cached_property
    def _store(self) -> Any:
        return self._connect()

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._store, method)(*arguments)
        except (RuntimeError, OSError, ValueError) as error:
            raise Error("rank_lost", str(error)) from None

    def rank(self) -> int:
        return self._rank

    def world_size(self) -> int:
        return self._world_size

    def set(self, key: str, value: bytes) -> None:
        self._ask("set", key, value)

    # The store's own get() would wait for the key.
    def get(self, key: str) -> bytes | None:
        return bytes(self._ask("get", key)) if self._ask("check", [key]) else None

    def erase(self, key: str) -> None:
        self._ask("delete_key", key)

    def collectives(self) -> int:
        group: Any = dist.group.WORLD
        try:
            return int(group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # no group, or a backend that does not count
            return 0


def _connect_by_environment() -> Any:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise ValueError(
            "WORLD_SIZE is set, but MASTER_ADDR or MASTER_PORT is not; start the job with torchrun"
        )
    is_server = int(os.environ["RANK"]) == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store: Any = vars(dist)["TCPStore"]  # absent where PyTorch was built without c10d
    return store(*address, is_master=is_server, wait_for_workers=False, multi_tenant=True)


def ranks_of_job() -> StoreRanks | None:
    """Those of the default process group, or else of the launcher."""
    if not dist.is_available():
        return None
    if dist.is_initialized():
        get_store: Callable[[], Any] = dist.distributed_c10d._get_default_store
        # A connection of our own, so that the trainer's never waits behind it.
        return StoreRanks(dist.get_rank(), dist.get_world_size(), get_store().clone)
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (
        StoreRanks(int(rank), int(size), _connect_by_environment)
        if rank.isdigit() and size.isdigit()
        else None
    )
