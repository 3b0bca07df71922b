"""What only a real GPU can show. With one, the other tests run on it too. These fill it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import HERE, assert_same, ckpt_json, needs_gpu, resume_tracked, steps_in

import ckpt

pytestmark = needs_gpu


@pytest.fixture(autouse=True)
def _empty_gpu():
    yield
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def hold_all_but(free_bytes):
    torch.cuda.empty_cache()
    return torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device="cuda")


def test_an_idle_step_does_not_wait_for_the_gpu(tmp_path):
    with ckpt.Manager(tmp_path, every=100, health={"memory_interval_seconds": 0}) as manager:
        manager.track(weights=(loss := torch.ones((), device="cuda")))
        at = manager.resume()
        for _ in range(2):
            torch.cuda._sleep(2_000_000_000)
            at.advance()
            manager.after_step(at, loss=loss * 2)
        assert not torch.cuda.current_stream().query()
    assert ckpt.Store(tmp_path).find(2).loss == 2


def test_a_save_follows_work_on_other_streams(tmp_path):
    weights = torch.zeros(1_000_000, device="cuda")
    with ckpt.Manager(tmp_path) as manager:
        manager.track(weights=weights)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(500_000_000)
            weights.fill_(3)
        manager.save(ckpt.Progress(1))
    assert ckpt.load(tmp_path)["weights"].unique().tolist() == [3]


def test_a_snapshot_at_99_percent_allocates_nothing_on_the_device(tmp_path):
    weights = torch.randn(8000, 8000, device="cuda").T
    with ckpt.Manager(tmp_path) as manager:
        manager.track(weights=weights)
        at = manager.resume()
        held = hold_all_but(64 << 20)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        at.advance()
        assert manager.after_step(at).saved
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    del held
    resume_tracked(tmp_path, weights=(other := torch.zeros_like(weights)))
    assert torch.equal(other, weights)


def test_a_leak_is_saved_shortly_before_it_ends_the_run(tmp_path):
    leaked = []
    with pytest.raises(torch.OutOfMemoryError), ckpt.Manager(tmp_path) as manager:
        manager.track(weights=(weights := torch.zeros(1000, device="cuda")))
        at = manager.resume()
        while True:
            leaked.append(torch.empty(700 << 20, dtype=torch.uint8, device="cuda"))
            weights += 1
            torch.cuda._sleep(10_000_000)
            torch.cuda.synchronize()
            at.advance()
            manager.after_step(at)
    leaked.clear()
    assert at.step - steps_in(tmp_path)[-1] <= 10
    assert ckpt.load(tmp_path)["weights"][0] == steps_in(tmp_path)[-1]


ALLOCATORS = {
    "native": "",
    "expandable": "expandable_segments:True",
    "async": "backend:cudaMallocAsync",
    "graph": "",
    "fraction": "",
    "page cache": "",
}


def run_with_allocator(directory, case, leak):
    """The allocator is chosen when PyTorch starts, so each case has a process of its own."""
    command = [sys.executable, HERE / "allocator_job.py", directory, case, str(leak)]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[case]}
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("case", ALLOCATORS)
def test_a_healthy_run_raises_no_alarm_with_any_allocator(tmp_path, case):
    result = run_with_allocator(tmp_path, case, leak=0)
    assert (result["ran_out"], result["micro_batch_size"]) == (False, 64)
    assert len(result["saved"]) <= 1


# A leak in unified memory ends in the kernel's OOM killer, which could take another process.
@pytest.mark.parametrize("case", [it for it in ALLOCATORS if it != "page cache"])
def test_a_leak_is_saved_in_time_with_any_allocator(tmp_path, case):
    if torch.cuda.get_device_properties(0).is_integrated:
        pytest.skip("this would fill the host's memory")
    result = run_with_allocator(tmp_path, case, leak=0.002)
    assert result["ran_out"]
    assert result["step"] - result["saved"][-1] <= 10


def test_overlap_never_commits_what_a_graph_has_written_since(tmp_path):
    model = torch.nn.Linear(8000, 8000, bias=False, device="cuda")
    torch.nn.init.zeros_(model.weight)
    model.weight.grad = -torch.ones_like(model.weight)
    optimizer, graph = torch.optim.SGD(model.parameters(), 1), torch.cuda.CUDAGraph()
    with ckpt.Manager(tmp_path, every=1, keep_last=9, overlap=True) as manager:
        manager.track(model=model, optimizer=optimizer)
        with torch.cuda.graph(graph):
            optimizer.step()
        for step in range(1, 7):
            optimizer.step() if step < 3 else graph.replay()
            manager.after_step(ckpt.Progress(step))
    assert steps_in(tmp_path) == [1, 3, 4, 5, 6]
    for step in steps_in(tmp_path):
        assert ckpt.load(tmp_path, step)["model"]["weight"].unique().tolist() == [step]


def test_a_real_out_of_memory_error_halves_the_slice(tmp_path):
    def gradient(directory, micro_batch_size):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout()).cuda()
        batch = torch.randn(16, 4, device="cuda")

        def run(part):
            model(batch[part.rows]).sum().backward()
            torch.empty(part.size << 28, dtype=torch.uint8, device="cuda")

        with ckpt.Manager(directory, micro_batch_size=micro_batch_size) as manager:
            manager.track(model=model)
            manager.run_micro_batches(manager.resume(), len(batch), run)
            return model[0].weight.grad, manager.micro_batch_size

    expected = gradient(tmp_path / "roomy", 4)
    held = hold_all_but(3 << 29)
    assert_same(gradient(tmp_path / "tight", None), expected)
    del held


def test_tuning_stops_short_of_a_real_out_of_memory_error(tmp_path):
    weights = torch.zeros(1000, device="cuda")

    def step(size):
        weights.add_(1)
        torch.empty(size << 30, dtype=torch.uint8, device="cuda")

    with ckpt.Manager(tmp_path) as manager:
        manager.track(weights=weights)
        size = manager.tune_batch_size(step, max_slowdown=1)
    assert 0.7 < (size << 30) / torch.cuda.mem_get_info()[1] <= 0.85
    assert not weights.any()


def test_readings_of_the_card_are_logged(tmp_path):
    with ckpt.Manager(tmp_path, readings_every=1) as manager:
        manager.track(weights=torch.zeros(1000, device="cuda"))
        manager.after_step(ckpt.Progress(1))
    (gpu,) = next(it["gpus"] for it in ckpt_json("log", tmp_path, "--steps") if it["event"] == "readings")
    assert gpu["memory_used"] > 0 and 10 < gpu["temperature"] < 100
