"""libckpt as the storage of torch.distributed.checkpoint.

dcp.save(state, storage_writer=ckpt.dcp.StorageWriter("runs/x", step=step, keep_last=3))
dcp.load(state, storage_reader=ckpt.dcp.StorageReader("runs/x"))
"""

from ._dcp_reader import StorageReader
from ._dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
