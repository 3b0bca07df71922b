import copy
import logging
import os
import signal
import sys
import threading
import weakref

import pytest
import torch
from support import (
    DEVICE,
    assert_same,
    ckpt_json,
    run_ckpt,
    run_script,
    small_model,
    start_python,
    steps_in,
    warnings_in,
)

import ckpt


def step(manager, at, **measures):
    at.advance()
    return manager.after_step(at, **measures)


def test_a_loop_saves_prunes_and_records(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ckpt")
    config = {"lr": 0.1, "betas": (0.9, 0.99), "data": tmp_path}
    with ckpt.Manager(tmp_path, every=20, keep_last=3, major_every=100, config=config) as manager:
        at = manager.resume()
        saved = [at.step for _ in range(130) if step(manager, at, loss=torch.tensor(0.25), lr=2).saved]
        manager.record(at, val_loss=torch.tensor(3.0))
    assert saved == [20, 40, 60, 80, 100, 120]
    assert steps_in(tmp_path) == [100, 120, 130]
    latest = ckpt.Store(tmp_path).find("latest")
    assert (latest.loss, latest.metrics) == (0.25, {"lr": 2, "val_loss": 3})
    assert sum("saved step-" in it.getMessage() for it in caplog.records) == 7
    with ckpt.Manager(tmp_path, keep_last=3, major_every=100, config=config | {"lr": 0.2}) as manager:
        assert manager.stored_config() == config
        assert manager.resume() == at
    assert warnings_in(caplog) == ["config.lr was 0.1 and is now 0.2"]


def test_a_save_is_unaffected_by_what_follows_it(tmp_path):
    weights, stats = torch.randn(4_000_000, device=DEVICE), {"list": [1]}
    expected = weights.clone()
    with ckpt.Manager(tmp_path) as manager:
        manager.track(weights=weights, stats=stats)
        manager.save(ckpt.Progress(1))
        weights.zero_()
        stats["list"].append(2)
    assert_same(ckpt.load(tmp_path), {"weights": expected, "stats": {"list": [1]}})


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError, SystemExit])
def test_an_exception_saves_no_half_step_and_frees_the_store(tmp_path, kind):
    with pytest.raises(kind), ckpt.Manager(tmp_path, every=2) as manager:
        at = manager.resume()
        for _ in range(3):
            step(manager, at)
        raise kind
    assert steps_in(tmp_path) == [2]
    assert ckpt.Manager(tmp_path).resume().step == 2


def test_a_second_trainer_is_refused_and_a_dropped_one_lets_go(tmp_path):
    manager = ckpt.Manager(tmp_path)
    manager.track(model=(model := small_model()), optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(ckpt.Error, match=str(os.getpid())) as refusal:
        ckpt.Manager(tmp_path)
    assert refusal.value.code == "busy"
    model = weakref.ref(model)
    del manager
    ckpt.Manager(tmp_path).close()
    assert model() is None


def test_what_cannot_be_saved_is_reported_at_the_first_step(tmp_path, caplog):
    stats = {"hook": lambda: None}
    with ckpt.Manager(tmp_path, every=2) as manager:
        manager.track(stats=stats)
        at = manager.resume()
        step(manager, at)
        assert ["can't be stored: stats.hook" in it for it in warnings_in(caplog)] == [True]
        step(manager, at)
    assert steps_in(tmp_path) == [2] and len(warnings_in(caplog)) == 1


def test_the_best_metric_is_missed_only_once_it_should_have_come(tmp_path, caplog):
    for name, scores in (("misspelled", {"val_loss": 1}), ("never recorded", None)):
        caplog.clear()
        with ckpt.Manager(tmp_path / name, every=1, keep_best=1, best_metric="val", async_=False) as manager:
            manager.track(weights=torch.zeros(1))
            step(manager, at := manager.resume())
            assert warnings_in(caplog) == []
            if scores:
                manager.record(at, **scores)
                assert len(warnings_in(caplog)) == 1
        assert warnings_in(caplog) == ["keep_best ranks by 'val', which no checkpoint has"]


class Interrupting:
    def __init__(self, action):
        self.state_dict = lambda: action() or {}

    def load_state_dict(self, state):
        raise AssertionError("nothing is resumed here")


def test_an_error_in_the_trainers_code_passes_through_unchanged(tmp_path):
    errors = [KeyboardInterrupt(), ZeroDivisionError()]

    def fail():
        if errors:
            raise errors.pop()

    with ckpt.Manager(tmp_path) as manager:
        manager.track(thing=Interrupting(fail))
        for kind in (ZeroDivisionError, KeyboardInterrupt):
            with pytest.raises(kind):
                manager.save(ckpt.Progress(1))
    assert steps_in(tmp_path) == [1]


def test_a_call_from_within_a_call_is_refused(tmp_path):
    manager = ckpt.Manager(tmp_path)
    manager.track(thing=Interrupting(manager.close))
    with pytest.raises(ckpt.Error, match="in the middle of another call"):
        manager.save(ckpt.Progress(1))


def test_other_threads_run_while_it_works(tmp_path):
    ckpt.save(tmp_path / "warm", {"weights": torch.ones(1)}, step=1)
    state, is_saving, ran_meanwhile = {"weights": torch.zeros(20_000_000).numpy()}, threading.Event(), []

    def watch():
        is_saving.wait()
        ran_meanwhile.append(not any(tmp_path.glob("run/*/manifest.json")))

    watcher = threading.Thread(target=watch)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so the watcher runs only if the lock is given up
    try:
        watcher.start()
        is_saving.set()
        ckpt.save(tmp_path / "run", state, step=1)
        watcher.join()
    finally:
        sys.setswitchinterval(interval)
    assert ran_meanwhile == [True]


def test_exit_waits_for_the_save_under_way_and_forks_leave_it_alone(tmp_path):
    output, errors = run_script(
        """
        import os, sys, warnings, torch, ckpt
        warnings.simplefilter("ignore", DeprecationWarning)
        manager = ckpt.Manager(sys.argv[1])
        manager.track(weights=torch.randn(20_000_000))
        manager.save(ckpt.Progress(1))
        if os.fork() == 0:
            try:
                manager.save(ckpt.Progress(5))
            except ckpt.Error as error:
                print(error)
            manager.close()
            sys.exit()
        print(os.wait()[1])
        manager.save(ckpt.Progress(2))
        """,
        tmp_path,
    )
    assert (output, errors) == ("a Manager can't be used in a forked process\n0\n", "")
    assert [(it.step, it.status) for it in ckpt.Store(tmp_path).verify()] == [(1, "ok"), (2, "ok")]


def test_ctrl_c_leaves_whole_checkpoints(tmp_path):
    script = """if True:
        import signal, sys, torch, ckpt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        weights = torch.zeros(5_000_000)
        with ckpt.Manager(sys.argv[1], every=1, keep_last=2) as manager:
            manager.track(weights=weights)
            at = manager.resume()
            while True:
                weights += 1
                at.advance()
                manager.after_step(at)
                print(at.step, flush=True)
    """
    process = start_python("-c", script, tmp_path)
    while int(process.stdout.readline()) < 3:
        pass
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
    latest = ckpt.Store(tmp_path).verify()[-1]
    assert latest.status == "ok" and latest.step >= 3
    assert ckpt.load(tmp_path)["weights"].unique().tolist() == [latest.step]


def test_a_signal_saves_and_stops_and_a_later_handler_still_runs(tmp_path):
    heard = []
    with ckpt.Manager(tmp_path) as manager:
        earlier = signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        at = manager.resume()
        assert not step(manager, at).stop
        signal.raise_signal(signal.SIGUSR1)
        assert step(manager, at).stop
        assert [(it.step, it.kind) for it in ckpt.Store(tmp_path).list()] == [(2, "emergency")]
    signal.signal(signal.SIGUSR1, earlier)
    assert heard == [1]


LATE_SIGNAL = """if True:
    import os, signal, sys, torch, ckpt
    from ckpt._framework import FrameworkRun

    def train(manager):
        manager.track(weights=torch.zeros(1))
        at = manager.resume()
        for _ in range(3):
            at.advance()
            manager.after_step(at)
        print("trained")
        os.kill(os.getpid(), signal.SIGTERM)
        return at

    directory, ending = sys.argv[1:]
    if ending == "framework":
        run = FrameworkRun(directory, {"every": 2})
        with run.cleanup:
            run.at = train(run.manager)
            run.close()
    elif ending == "collected":
        train(ckpt.Manager(directory, every=2))
    else:
        with ckpt.Manager(directory, every=2) as manager:
            train(manager)
            if ending == "exception":
                raise ValueError("the real cause")
    print("the next stage")
"""


@pytest.mark.parametrize(
    ("ending", "status", "steps"),
    [
        ("with", -signal.SIGTERM, [2, 3]),
        pytest.param("exception", -signal.SIGTERM, [2], marks=pytest.mark.slow),
        pytest.param("collected", -signal.SIGTERM, [2], marks=pytest.mark.slow),
        pytest.param("framework", ckpt.EXIT_PREEMPTED, [2, 3], marks=pytest.mark.slow),
    ],
)
def test_a_signal_after_the_last_step_ends_the_process(tmp_path, ending, status, steps):
    output, errors = run_script(LATE_SIGNAL, tmp_path, ending, expect=status)
    assert output == "trained\n" and "after the last step" in errors
    assert ("ValueError: the real cause" in errors) == (ending == "exception")
    assert steps_in(tmp_path) == steps


@pytest.mark.slow
def test_ckpt_run_takes_a_late_signal_for_a_preemption(tmp_path):
    command = (sys.executable, "-c", LATE_SIGNAL, tmp_path, "with")
    assert run_ckpt("run", tmp_path, "--", *command, expect=ckpt.EXIT_PREEMPTED).stdout == "trained\n"


def test_a_second_resume_does_not_call_trained_weights_step_0(tmp_path):
    with ckpt.Manager(tmp_path) as manager:
        manager.track(weights=torch.zeros(1))
        manager.resume()
        step(manager, manager.resume())
        with pytest.raises(ckpt.Error, match="no checkpoint to go back to") as error:
            manager.resume()
    assert error.value.code == "invalid_state" and steps_in(tmp_path) == [1]


def test_the_guard_snapshots_and_advises_a_smaller_batch(tmp_path, caplog):
    with ckpt.Manager(tmp_path, micro_batch_size=8, health={"memory_threshold": 1e-9}) as manager:
        manager.track(model=small_model())
        assert step(manager, manager.resume()) == ckpt.Advice(stop=False, saved=True, micro_batch_size=4)
    assert ckpt.Store(tmp_path).find(1).kind == "emergency"
    assert any("memory is at" in it for it in warnings_in(caplog))
    assert "RAM" in ckpt.read_health(tmp_path).summary()


def train_in_slices(directory, fits, micro_batch_size=None):
    model, stats, activations = small_model(), {"rows": 0}, []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batch = torch.randn(8, 4, device=DEVICE)

    def run(part):
        assert all(it() is None for it in activations), "a failed pass is still in memory"
        hidden = model(batch[part.rows].repeat(2, 1))
        stats["rows"] += part.size
        (hidden.mean() * part.weight).backward()
        if part.size > fits(at.step):
            activations.append(weakref.ref(hidden))
            torch.empty(2**50, device=DEVICE)
        return hidden.mean()

    with ckpt.Manager(directory, micro_batch_size=micro_batch_size) as manager:
        manager.track(model=model, optimizer=optimizer, stats=stats)
        at = manager.resume()
        while at.step < 3:
            optimizer.zero_grad()
            loss = manager.run_micro_batches(at, len(batch), run)
            optimizer.step()
            step(manager, at, loss=loss)
        return copy.deepcopy(model.state_dict()), stats, loss, manager.micro_batch_size


def test_a_batch_that_does_not_fit_is_repeated_in_smaller_slices(tmp_path):
    assert_same(train_in_slices(tmp_path / "a", lambda _: 2), train_in_slices(tmp_path / "b", lambda _: 8, 2))


def test_at_size_one_the_last_finished_step_is_saved(tmp_path):
    with pytest.raises(ckpt.Error, match="step 2 is saved") as error:
        train_in_slices(tmp_path, lambda step: 8 if step < 2 else 0)
    assert error.value.code == "out_of_memory"
    assert ckpt.load(tmp_path)["stats"] == {"rows": 16}
    assert ckpt.load(tmp_path)["model"]["1.num_batches_tracked"] == 2


class FarAway:
    """A loss on a device, where a reading would be a sync."""

    is_cpu, shape = False, torch.Size()

    def __init__(self, readings, value=0):
        self.readings, self.value = readings, value

    def detach(self):
        return self

    def clone(self):
        return FarAway(self.readings, self.value)

    def item(self):
        self.readings.append(self.value)
        return self.value


class Unreadable(FarAway):
    def clone(self):
        return self

    def item(self):
        raise self.value


def test_a_loss_that_cannot_be_read_costs_no_checkpoint_but_ctrl_c_gets_through(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt), ckpt.Manager(tmp_path, every=1) as manager:
        at = manager.resume()
        for _ in range(2):
            assert step(manager, at, loss=Unreadable([], OSError("the device is gone"))).saved
        step(manager, at, loss=Unreadable([], KeyboardInterrupt()))
    assert [(it.step, it.loss) for it in ckpt.Store(tmp_path).list()] == [(1, None), (2, None)]
    [warning] = warnings_in(caplog)
    assert "could not be read" in warning and "the device is gone" in warning


def test_losses_on_a_device_are_read_late_and_are_still_those_of_their_steps(tmp_path):
    loss = FarAway([])
    with ckpt.Manager(tmp_path, every=10) as manager:
        at = manager.resume()
        for loss.value in range(1, 16):
            step(manager, at, loss=loss)
        assert max(loss.readings) == 10
    assert [it.loss for it in ckpt.Store(tmp_path).list()] == [10, 15]
    assert [it["loss"] for it in ckpt_json("log", tmp_path, "--steps") if "loss" in it] == list(range(1, 16))
