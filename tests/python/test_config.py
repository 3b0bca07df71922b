import argparse
import dataclasses
import datetime
import enum
import logging
import sys
import types
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from support import assert_same, warnings_in

import ckpt

Precision = enum.StrEnum("Precision", "BF16 FP32")


@dataclasses.dataclass(slots=True)
class Data:
    folder: Path = Path("data")
    precision: Precision = Precision.BF16


@dataclasses.dataclass
class Training:
    rate: float = 0.1
    data: Data = dataclasses.field(default_factory=Data)


class Defaults:
    rate = 0.5

    def __init__(self):
        self.rate, self.data, self._cache = 0.1, Data(), object()


class Secretive:
    token = "secret"

    def to_dict(self):
        return {"rate": 0.1, "data": Data()}


def stored(folder, config):
    ckpt.save(folder, {}, step=1, config=config)
    return ckpt.Store(folder).open().config


@pytest.mark.parametrize(
    "config",
    [
        Training(),
        argparse.Namespace(
            rate=0.1, data=types.SimpleNamespace(folder=Path("data"), precision=Precision.BF16)
        ),
        OmegaConf.structured(Training),
        OmegaConf.create({"rate": 0.1, "data": {"folder": Path("data"), "precision": "bf${oc.decode:'16'}"}}),
        namedtuple("Settings", "rate data")(0.1, Data()),
        types.MappingProxyType({"rate": 0.1, "data": Data()}),
        Defaults(),
        Secretive(),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_config_is_stored_as_plain_values(tmp_path, config):
    assert_same(
        stored(tmp_path, config), {"rate": 0.1, "data": {"folder": Path("data"), "precision": "bf16"}}
    )


def test_no_value_in_a_config_object_is_refused(tmp_path):
    config = argparse.Namespace(
        command=lambda: 0,
        layer=torch.nn.GELU,
        log=sys.__stderr__,
        logger=logging.getLogger("trainer"),
        weights=torch.tensor([1.0, 2.0]),
        device=torch.device("cpu"),
        day=datetime.date(2026, 1, 2),
        hydra=OmegaConf.create({"out": "???", "job": "${hydra:job.name}", "sizes": [1, "${.0}"]}),
        seed=np.int64(3),
    )
    config.parent = config
    assert stored(tmp_path, config) == {
        "command": "test_config.test_no_value_in_a_config_object_is_refused.<locals>.<lambda>",
        "layer": "torch.nn.modules.activation.GELU",
        "log": "_io.TextIOWrapper",
        "logger": "logging.Logger",
        "weights": [1.0, 2.0],
        "device": torch.device("cpu"),
        "day": "2026-01-02",
        "hydra": {"out": "???", "job": "${hydra:job.name}", "sizes": [1, 1]},
        "seed": 3,
        "parent": "argparse.Namespace",
    }


def test_a_resume_reports_only_what_has_changed(tmp_path, caplog):
    for config in (Training(), OmegaConf.structured(Training), Training(rate=0.2)):
        with ckpt.Manager(tmp_path, config=config) as manager:
            at = manager.resume()
            at.advance()
            manager.save(at)
    assert warnings_in(caplog) == ["config.rate was 0.1 and is now 0.2"]
