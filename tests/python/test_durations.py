"""A capital M may mean minutes or months, so no duration takes it for either."""

import pytest
import torch
from support import run_ckpt, steps_in

import ckpt

WEIGHTS = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    "command",
    [
        ("policy", "--keep-within"),
        ("prune", "--keep-abandoned-for"),
        ("list", "--max-age"),
        ("health", "--interval"),
        ("run", "--backoff"),
    ],
)
def test_every_flag_refuses_it(tmp_path, command):
    ckpt.save(tmp_path, WEIGHTS, step=1)
    message = run_ckpt(command[0], tmp_path, command[1], "2M", expect=2).stderr
    assert "ambiguous" in message and "2m" in message and "60d" in message


@pytest.mark.parametrize("text", ["1M", " 1.5 M", "1M2d"])
def test_an_option_refuses_it(tmp_path, text):
    with pytest.raises(ckpt.Error, match="ambiguous"):
        ckpt.Manager(tmp_path, keep_within=text)


@pytest.mark.parametrize(("text", "stored"), [("1m", "1m"), ("1MIN", "1m"), ("1H30M", "1h30m"), ("7D", "7d")])
def test_clear_forms_are_stored_in_a_form_that_reads_back(tmp_path, text, stored):
    ckpt.save(tmp_path, WEIGHTS, step=1, keep_within=text)
    ckpt.save(tmp_path, WEIGHTS, step=2)
    assert f'keep_within = "{stored}"' in (tmp_path / "ckpt.toml").read_text()
    assert steps_in(tmp_path)[-1] == 2
