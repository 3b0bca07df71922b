"""Lets PyTorch's Distributed Checkpoint save to and load from a run.

Import it with `import ckpt.dcp`. There is an example in docs/distributed.md.
"""

from ._dcp_reader import StorageReader
from ._dcp_writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
