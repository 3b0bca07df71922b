"""A resume refills the live objects in place, and keeps their ties to the rest of the trainer."""

import random
import threading
from collections import defaultdict

import pytest
import torch
from sample_objects import Frozen, Holder, Plain
from support import assert_same, resume_tracked, save_tracked, small_model, train_steps
from torch import nn

import ckpt


def test_shared_lists_and_parameters_as_keys_stay_the_live_ones(tmp_path):
    def parts(seed):
        model, log = small_model(seed), [seed]
        return {
            "model": model,
            "more": {"a": log, "b": log},
            "ema": {it: it + 1 for it in model.parameters()},
        }

    save_tracked(tmp_path, **parts(1))
    resume_tracked(tmp_path, **(live := parts(2)))
    assert live["more"]["a"] is live["more"]["b"] == [1]
    assert all(live["ema"][it].equal(it + 1) for it in live["model"].parameters())


def test_objects_in_a_tracked_container_are_refilled_in_place(tmp_path):
    save_tracked(tmp_path, stats={"meter": Plain(seen=[1, 2], total=torch.tensor(3.0)), "fixed": Frozen(1)})
    seen, total, fixed = [], torch.tensor(0.0), Frozen(0)
    stats = {"meter": (meter := Plain(seen=seen, total=total, late=1)), "fixed": fixed}
    resume_tracked(tmp_path, stats=stats)
    assert stats["meter"] is meter and meter.seen is seen and meter.total is total
    assert vars(meter) == {"seen": [1, 2], "total": 3}
    assert (stats["fixed"], fixed) == (Frozen(1), Frozen(0))


def test_a_failed_pass_is_undone_in_objects_and_generators(tmp_path):
    meter, generator = Plain(samples=0), random.Random(0)

    def run(part):
        meter.samples += part.size
        meter.drawn = generator.random()
        if part.size > 2:
            raise torch.OutOfMemoryError

    with ckpt.Manager(tmp_path) as manager:
        manager.track(stats=[meter, generator])
        manager.run_micro_batches(manager.resume(), 4, run)
    expected = random.Random(0)
    assert vars(meter) == {"samples": 4, "drawn": [expected.random() for _ in range(2)][1]}


def test_modules_and_optimizers_in_a_container_go_through_their_state_dicts(tmp_path):
    def make(seed):
        model = small_model(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        return [model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)]

    first, second = make(0), make(1)
    train_steps(*first[:2])
    first[2].step()
    save_tracked(tmp_path, parts=first)
    train_steps(*first[:2])
    with pytest.raises(ckpt.Error, match=r"parts\.2 is a .*LambdaLR in the checkpoint; put one there"):
        resume_tracked(tmp_path, parts=second[:2])
    resume_tracked(tmp_path, parts=list(second))
    train_steps(*second[:2])
    assert_same([it.state_dict() for it in second], [it.state_dict() for it in first])


def test_a_scheduler_inside_another_keeps_the_live_optimizer(tmp_path):
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
        return {"optimizer": optimizer, "warmup": Holder(torch.optim.lr_scheduler.StepLR(optimizer, 2))}

    first, second = make(), make()
    first["warmup"].value.step()
    save_tracked(tmp_path, **first)
    resume_tracked(tmp_path, **second)
    second["warmup"].value.step()
    assert second["optimizer"].param_groups[0]["lr"] == 0.1
    with pytest.raises(ckpt.Error, match="refers to 'optimizer', which is not tracked"):
        resume_tracked(tmp_path, warmup=second["warmup"])


def test_what_cannot_be_stored_keeps_its_live_value(tmp_path):
    def make(count):
        inner = Plain(count=count, lock=threading.Lock())
        counts = defaultdict(lambda: 7, a=count)
        return {
            "count": count,
            "hooks": [count, lambda: count],
            "inner": inner,
            "counts": counts,
            "log": None,
        }

    with (tmp_path / "log").open("w") as log:
        saved = make(1) | {"log": log, "late": lambda: 0}
        save_tracked(tmp_path / "run", stats=saved, holder=Holder(saved))
    stats, holder = make(0), Holder(make(0))
    locks = [it["inner"].lock for it in (stats, holder.value)]
    resume_tracked(tmp_path / "run", stats=stats, holder=holder)
    for restored, lock in zip((stats, holder.value), locks, strict=True):
        assert (restored["count"], restored["hooks"][0], restored["hooks"][1]()) == (1, 1, 0)
        assert vars(restored["inner"]) == {"count": 1, "lock": lock}
        assert (restored["counts"]["a"], restored["counts"]["b"]) == (1, 7)
        assert restored["log"] is None and "late" not in restored
