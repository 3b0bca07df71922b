"""Lightning and the Trainer on several ranks. The ranks' own assertions are in framework_jobs.py."""

import pytest
import torch
from support import HERE, needs_gpu, run_python

import ckpt

pytestmark = [pytest.mark.slow, pytest.mark.frameworks, pytest.mark.torchrun]


def run_jobs(folder, device, *jobs):
    arguments = [f"{ranks}:{','.join(scenarios)}" for ranks, *scenarios in jobs]
    run_python(HERE / "framework_jobs.py", folder, device, *arguments)


def assert_each_rank_wrote_its_shards(run, ranks):
    saved = ckpt.Store(run).find("latest")
    sizes = [it.stat().st_size for it in saved.path.glob("*.data")]
    assert saved.world_size == len(sizes) == ranks and min(sizes) > max(sizes) / 4


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs a GPU there")
def test_sharded_models_resume_exactly_and_on_other_ranks(tmp_path):
    lightning = ("lightning_fsdp", "lightning_tensor_parallel", "lightning_moves_over_from_its_own_shards")
    trainer = ("trainer_fsdp", "trainer_shards_imported_experts")
    mirrored = ("lightning_with_separate_disks", "trainer_with_separate_disks")
    run_jobs(
        tmp_path,
        "cpu",
        (2, *lightning, "lightning_with_a_stream_on_each_rank", *trainer, *mirrored),
        (3, "lightning_on_other_ranks", "trainer_on_other_ranks"),
        (4, "lightning_in_two_dimensions"),
    )
    for run in ("lightning", "lightning_tensor", "trainer"):
        assert_each_rank_wrote_its_shards(tmp_path / run, 2)


@pytest.mark.skipif(torch.__version__ >= "2.6", reason="the test above and test_torchrun.py cover more")
def test_ddp_and_tensor_parallelism_resume_exactly(tmp_path):
    run_jobs(tmp_path, "cpu", (2, "lightning_ddp", "lightning_tensor_parallel", "trainer_ddp"))
    assert_each_rank_wrote_its_shards(tmp_path / "lightning_tensor", 2)


@needs_gpu
def test_on_gpus_the_frameworks_set_up_fsdp2_themselves(tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    fewer = [(1, "lightning_on_other_ranks", "trainer_on_other_ranks")] if ranks > 1 else []
    run_jobs(tmp_path, "cuda", (ranks, "lightning_fsdp", "trainer_fsdp"), *fewer)
    for run in ("lightning", "trainer"):
        assert_each_rank_wrote_its_shards(tmp_path / run, ranks)
