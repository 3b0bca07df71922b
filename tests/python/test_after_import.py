"""What a trainer meets when it goes on from another tool's file."""

import argparse

import pytest
import torch
from support import run_ckpt, small_model, warnings_in

import ckpt


@pytest.mark.parametrize(
    ("key", "config"), [("config", {"lr": 0.1}), ("args", argparse.Namespace(lr=0.1)), ("cfg", {"lr": 0.1})]
)
def test_the_files_config_is_kept_and_a_part_that_it_lacks_starts_afresh_once(tmp_path, caplog, key, config):
    torch.save({"model": small_model().state_dict(), "step": 5, key: config}, tmp_path / "old.pt")
    run_ckpt("import", tmp_path / "old.pt", tmp_path / "run")
    for expected in ([], [5]):
        seen = []
        with ckpt.Manager(tmp_path / "run") as manager:
            assert manager.stored_config() == {"lr": 0.1}
            manager.track(model=small_model(), seen=seen)
            at = manager.resume(allow_missing="seen")
            assert seen == expected
            seen.append(at.step)
            at.advance()
            manager.after_step(at)
    assert ckpt.Store(tmp_path / "run").open("latest").config == {"lr": 0.1}
    assert warnings_in(caplog) == [
        "the checkpoint lacks 'seen', which starts afresh",
        "the checkpoint has no random state, so the run will not repeat bit for bit",
    ]
