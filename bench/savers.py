"""libckpt and its peers, behind one interface. Each syncs its files, and restores into the live tensors."""

import os
import pickle
import shutil
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as torch_dcp
from measure import seconds_for, sync_all
from safetensors import safe_open
from safetensors.torch import save_file
from states import State
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ckpt

dcp: Any = torch_dcp
CORES = len(os.sched_getaffinity(0))


class Saver:
    name: str
    keeps_memory = False  # Its first save allocates what the later ones reuse.

    def __init__(self, state: State, folder: Path) -> None:
        self.state, self.folder, self.file = state, folder, folder / "state"

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()

    def start(self) -> None:
        """Returns once training could go on."""
        raise NotImplementedError

    def finish(self) -> None:
        """Returns once the save is durable."""

    def warm_up(self) -> None:
        self.clear()
        self.start()
        self.finish()
        self.clear()

    def restore(self) -> None:
        raise NotImplementedError

    def newest(self) -> Path:
        return self.folder


class Libckpt(Saver):
    name = "libckpt"

    def __init__(self, state: State, folder: Path, **options: Any) -> None:
        super().__init__(state, folder)
        self.manager = ckpt.Manager(folder, every=1, **options)
        self.manager.track(**state.parts)
        self.at = self.manager.resume()

    def clear(self) -> None:
        """Deletes old checkpoints before the timing starts, as is done for the other savers."""
        for old in sorted(self.folder.glob("step-*"))[:-1]:
            shutil.rmtree(old)

    def start(self) -> None:
        self.at.advance()
        self.manager.after_step(self.at)

    def finish(self) -> None:
        self.manager.wait()

    def restore(self) -> None:
        self.at = self.manager.resume()

    def newest(self) -> Path:
        return max(self.folder.glob("step-*"))

    def blocked_around(self, step_seconds: float) -> float:
        """Returns how long a save blocks training, if the step leaves the cores free as a GPU step does."""
        blocked = seconds_for(self.start, settle=False)
        time.sleep(step_seconds)
        blocked += seconds_for(self.manager.before_update)
        self.finish()
        return blocked


class TorchSave(Saver):
    name = "torch.save"

    def start(self) -> None:
        torch.save(self.state.tensors, self.file)
        sync_all(self.folder)

    def restore(self) -> None:
        for name, it in torch.load(self.file, mmap=True, map_location="cpu").items():
            self.state.tensors[name].copy_(it)


class Safetensors(Saver):
    name = "safetensors"

    def start(self) -> None:
        save_file(self.state.tensors, self.file)
        sync_all(self.folder)

    def restore(self) -> None:
        with safe_open(self.file, "pt") as file:
            for name, it in self.state.tensors.items():
                it.copy_(file.get_tensor(name))


class Dcp(Saver):
    name = "DCP save"

    def writer(self) -> Any:
        return dcp.FileSystemWriter(self.folder, thread_count=CORES, sync_files=True)

    def start(self) -> None:
        dcp.save(self.state.tensors, storage_writer=self.writer(), no_dist=True)

    def restore(self) -> None:
        dcp.load(self.state.tensors, checkpoint_id=self.folder, no_dist=True)


class AsyncDcp(Dcp):
    """Its staging memory is kept between saves, and pinned on a GPU."""

    name = "DCP async_save"
    keeps_memory = True

    def __init__(self, state: State, folder: Path) -> None:
        super().__init__(state, folder)
        on_gpu = any(it.is_cuda for it in state.tensors.values())
        self._stager = DefaultStager(StagingOptions(on_gpu, False, False, on_gpu))
        vars(self._stager)["close"] = lambda: None  # PyTorch 2.11 would close the stager after each save

    def start(self) -> None:
        self._saved: Future[Any] = dcp.async_save(
            self.state.tensors, storage_writer=self.writer(), async_stager=self._stager, no_dist=True
        )

    def finish(self) -> None:
        self._saved.result()


class Zipnn(Saver):
    name = "ZipNN"

    def __init__(self, state: State, folder: Path, threads: int = CORES) -> None:
        from zipnn import ZipNN

        super().__init__(state, folder)
        self.codec = ZipNN(input_format="torch", threads=threads)

    def start(self) -> None:
        with self.file.open("wb") as file:
            # ZipNN reorders the bits of its input in place, so it gets a copy.
            sizes = [
                file.write(self.codec.compress(it.to("cpu", copy=True).flatten()))
                for it in self.state.tensors.values()
            ]
        (self.folder / "sizes").write_bytes(pickle.dumps(sizes))
        sync_all(self.folder)

    def restore(self) -> None:
        sizes = pickle.loads((self.folder / "sizes").read_bytes())
        with self.file.open("rb") as file:
            for it, size in zip(self.state.tensors.values(), sizes, strict=True):
                it.copy_(self.codec.decompress(file.read(size)).view_as(it))


PEERS = {"torch": TorchSave, "safetensors": Safetensors, "dcp": Dcp, "async": AsyncDcp, "zipnn": Zipnn}
