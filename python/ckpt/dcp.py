"""Lets torch.distributed.checkpoint save to and load from a libckpt run.

dcp.save(state, storage_writer=ckpt.dcp.StorageWriter("runs/x", step=step, keep_last=3))
dcp.load(state, storage_reader=ckpt.dcp.StorageReader("runs/x"))
"""

from ._dcp_reader import StorageReader
from ._dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
