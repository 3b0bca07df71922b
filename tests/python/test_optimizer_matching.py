"""Runs the cases that tests/adapter/optimizers_test.cpp runs in C++. The table explains its own fields."""

import copy
import json
from pathlib import Path
from typing import Any

import pytest
import torch
from support import assert_same, resume_tracked
from torch import nn

import ckpt

TABLE = json.loads((Path(__file__).parents[1] / "fixtures" / "optimizer_matching.json").read_text())


def saved_optimizer(saved: dict[str, Any]) -> dict[str, Any]:
    kind, dtype = TABLE["kinds"][saved["kind"]], getattr(torch, saved.get("dtype", "float32"))
    groups = []
    for group in saved["groups"]:
        options = kind["options"] | group.get("options", {})
        members = {key: group[key] for key in ("params", "param_names") if key in group}
        groups.append(
            {key: it for key, it in options.items() if key not in group.get("without", ())} | members
        )
    state = {
        int(number): kind["scalars"]
        | {name: torch.full(shape, int(number), dtype=dtype) for name in kind["moments"]}
        for number, shape in saved["state"].items()
    }
    return {"state": state, "param_groups": groups}


def live_optimizer(live: dict[str, Any]) -> tuple[nn.ParameterDict, torch.optim.Optimizer]:
    names = [name for group in live["groups"] for name in group] + live.get("unoptimized", [])
    model = nn.ParameterDict({name: torch.ones(TABLE["parameter_shape"]) for name in names})
    groups = [{"params": [model[name] for name in group]} for group in live["groups"]]
    options = {"momentum": 0.9} if live["kind"] == "SGD" else {}
    optimizer = getattr(torch.optim, live["kind"])(groups, lr=0.01, **options)
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, -0.5)
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("case", TABLE["cases"], ids=lambda case: case["name"])
def test_a_saved_optimizer_is_matched_as_the_table_says(tmp_path: Path, case: dict[str, Any]) -> None:
    expected = case.get("expected") or case["expected_python"]
    saved = saved_optimizer(case["saved"])
    model, optimizer = live_optimizer(case["live"])
    models = {"model": model} if case["live"]["named"] else {}
    ckpt.save(tmp_path, {"optimizer": saved} | {name: model.state_dict() for name in models}, step=1)

    if "mismatch" in expected:
        before = copy.deepcopy(optimizer.state_dict())
        with pytest.raises(ckpt.Error) as error:
            resume_tracked(tmp_path, optimizer=optimizer, **models)
        assert error.value.code == "mismatch"
        assert sorted(str(error.value).split("\n  optimizer.")[1:]) == expected["mismatch"]
        assert_same(optimizer.state_dict(), before)
        return

    resume_tracked(tmp_path, optimizer=optimizer, **models)
    assert [it["lr"] for it in optimizer.param_groups] == [it["lr"] for it in saved["param_groups"]]
    assert expected["restored"].keys() == set(model)
    for name, number in expected["restored"].items():
        if number is None:
            assert model[name] not in optimizer.state
            continue
        for moment in TABLE["kinds"][case["saved"]["kind"]]["moments"]:
            assert_same(optimizer.state[model[name]][moment], saved["state"][number][moment], name)
