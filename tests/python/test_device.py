"""The path that a GPU's tensors take, with host memory standing in for the GPU's."""

from types import SimpleNamespace

import pytest
import torch
from support import assert_same, warnings_in

import ckpt
from ckpt import _core, _cuda, _state


class StandInGpu(_cuda.CudaDevice):
    def __init__(self):
        super().__init__(0)
        self.peak, self.calls = 10, []
        self._on_device = self._on_host
        self.cuda_index = lambda: None
        for name in ("synchronize", "empty_cache", "reset_peak"):
            setattr(self, name, lambda name=name: self.calls.append(name))

    def mark_copies(self):
        return lambda: self.calls.append("event")

    def allocate_pinned(self, size):
        buffer = torch.empty(size, dtype=torch.uint8)
        buffer.address = buffer.data_ptr()
        return buffer

    def memory(self):
        return 10, 100, self.peak, 0, 0, 0


class OnStandIn(_state.State):
    def __init__(self, tensor, gpu):
        self.handle = _core.Device(gpu)
        self.view = _core.TensorView(
            tensor, tensor.data_ptr(), "float32", tensor.shape, tensor.stride(), self.handle
        )

    def devices(self):
        return [self.handle]

    def capture(self):
        return self.view

    def check(self, saved, check):
        check.tensor("", saved, self.view)

    def restore(self, saved, loader):
        loader.read_into(saved, self.view)


def test_device_memory_is_copied_both_ways_and_watched(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _device: torch.get_rng_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda _state, device: gpu.calls.append(str(device)))
    gpu, tensors = StandInGpu(), {"packed": torch.randn(5_000_000), "strided": torch.randn(300, 400).T}
    expected = {name: it.clone() for name, it in tensors.items()}
    with ckpt.Manager(tmp_path, every=1000, health={"memory_interval_seconds": 0}) as manager:
        manager.track(**{name: OnStandIn(it, gpu) for name, it in tensors.items()})
        manager.save(at := manager.resume())
        at.advance()
        assert not manager.after_step(at).saved
        gpu.peak = 95
        at.advance()
        assert manager.after_step(at).saved
        assert gpu.calls[-2:] == ["empty_cache", "reset_peak"]
        assert "cuda:0 memory is at 95.0%" in warnings_in(caplog)[0]
        for tensor in tensors.values():
            tensor.zero_()
        manager.resume()
    assert {"cuda:0", "event"} <= set(gpu.calls)
    for state in (tensors, ckpt.load(tmp_path, 0)):
        assert_same(state, expected)


@pytest.mark.parametrize(("fraction", "has_alarm"), [(1.0, False), (0.5, True)])
def test_a_memory_fraction_is_a_limit(tmp_path, monkeypatch, fraction, has_alarm):
    gpu = StandInGpu()
    gpu.memory = lambda: _cuda.CudaDevice.memory(gpu)
    sizes = {"allocated_bytes": 470, "reserved_bytes": 480, "inactive_split_bytes": 0}
    stats = {name: {"all": {"current": size, "peak": size}} for name, size in sizes.items()}
    answers = {
        "memory_stats_as_nested_dict": stats | {"num_alloc_retries": 0},
        "mem_get_info": (520, 1000),
        "get_per_process_memory_fraction": fraction,
        "get_device_properties": SimpleNamespace(is_integrated=0),
        "get_rng_state": torch.get_rng_state(),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _device, answer=answer: answer, raising=False)
    with ckpt.Manager(tmp_path, every=1000) as manager:
        manager.track(weights=OnStandIn(torch.zeros(9), gpu))
        assert manager.after_step(ckpt.Progress(1)).saved == has_alarm
