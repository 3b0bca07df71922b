"""Overlapped copies, and files that checkpoints share."""

import pytest
import torch
from support import DEVICE, assert_same, small_model, steps_in, train_steps, warnings_in
from torch import nn

import ckpt
from ckpt._state import overlap as overlap_support


def train(directory, model, step, steps=4, **options):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    with ckpt.Manager(directory, every=1, **options) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        while at.step < steps:
            step(model, optimizer, at.step)
            at.advance()
            manager.after_step(at)


def plain_step(model, optimizer, _step):
    optimizer.zero_grad()
    model(torch.randn(6, 4, device=DEVICE)).square().mean().backward()
    optimizer.step()


def step_with_closure(model, optimizer, _step):
    train_steps(model, optimizer, 1)


def step_that_a_scaler_skips(model, optimizer, step):
    scaler = torch.amp.GradScaler(DEVICE)
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(6, 4, device=DEVICE)).mean() * (torch.inf if step < 2 else 1)).backward()
    scaler.step(torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("step", [plain_step, step_with_closure, step_that_a_scaler_skips])
def test_overlapped_checkpoints_are_those_of_the_default_mode(tmp_path, step):
    for overlap in (False, True):
        model = nn.Sequential(small_model(), nn.Linear(1, 2000), nn.Linear(2000, 2000)).to(DEVICE)
        train(tmp_path / str(overlap), model, step, overlap=overlap)
    for number in range(1, 5):
        assert_same(
            *(ckpt.load(tmp_path / it, number, only=["model", "optimizer"]) for it in ("False", "True"))
        )


def test_an_embedding_with_max_norm_is_copied_at_once(tmp_path):
    def step(model, optimizer, _step):
        model(torch.arange(9, device=DEVICE)).sum().backward()
        optimizer.step()

    train(tmp_path, nn.Embedding(9, 4, max_norm=0.1).to(DEVICE), step, overlap=True)
    assert steps_in(tmp_path) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["model.0.weight", "optimizer.state.0.exp_avg"])
def test_an_early_change_fails_that_save_and_no_other(tmp_path, name):
    def step(model, optimizer, number):
        weight = model[0].weight
        if number == 2:
            (weight.detach() if name.startswith("model") else optimizer.state[weight]["exp_avg"])[0, 0] = 0
        plain_step(model, optimizer, number)

    with pytest.raises(ckpt.Error, match=f"step 2 was not saved: {name} changed"):
        train(tmp_path, small_model(), step, overlap=True)
    assert steps_in(tmp_path) == [1, 3]


def replay(model, step):
    """Writes all but the last row as a CUDA graph does: no hook runs, and no version counter moves."""
    model.weight.data[:-1].fill_(step + 1)


def assert_each_checkpoint_holds_its_step(directory):
    for step in steps_in(directory):
        assert ckpt.load(directory, step)["model"]["weight"][:-1].unique().tolist() == [step]


def test_steps_that_are_replayed_copy_at_once_and_say_so(tmp_path, caplog):
    train(tmp_path, nn.Linear(99, 99).to(DEVICE), lambda model, _, step: replay(model, step), overlap=True)
    assert steps_in(tmp_path) == [1, 2, 3, 4]
    assert_each_checkpoint_holds_its_step(tmp_path)
    (warning,) = warnings_in(caplog)
    assert "saves copy at once" in warning


# The replay may come before the copy, during it or after it.
@pytest.mark.parametrize("width", [99, 3000])
def test_the_first_replay_after_a_warm_up_never_mixes_steps(tmp_path, width):
    def step(model, optimizer, number):
        if number < 2:
            optimizer.step()
        replay(model, number)

    train(tmp_path, nn.Linear(width, width).to(DEVICE), step, overlap=True)
    assert steps_in(tmp_path) == [1, 3, 4]
    assert_each_checkpoint_holds_its_step(tmp_path)


def test_the_checksum_for_gpus_sees_a_write_that_touches_no_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(overlap_support, "_is_on_gpu", lambda _tensor: True)

    def step(model, optimizer, number):
        if number == 2:
            model.weight.data[5, 5] += 1
        optimizer.step()

    with pytest.raises(ckpt.Error, match=r"step 2 was not saved: model\.weight changed"):
        train(tmp_path, nn.Linear(99, 99).to(DEVICE), step, overlap=True)
    assert steps_in(tmp_path) == [1, 3]


def test_a_replay_that_calls_before_update_needs_no_warning(tmp_path, caplog):
    model = nn.Linear(99, 99).to(DEVICE)
    with ckpt.Manager(tmp_path, every=1, overlap=True) as manager:
        manager.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
        for step in range(3):
            manager.before_update()
            replay(model, step)
            manager.after_step(ckpt.Progress(step + 1))
    assert (steps_in(tmp_path), warnings_in(caplog)) == ([1, 2, 3], [])
    assert_each_checkpoint_holds_its_step(tmp_path)


def test_memory_that_a_parameter_lets_go_of_is_still_copied(tmp_path):
    model = nn.Linear(3000, 3000).to(DEVICE)
    expected = model.weight.detach().to("cpu", copy=True)
    with ckpt.Manager(tmp_path, every=1, overlap=True) as manager:
        manager.track(model=model)
        manager.after_step(ckpt.Progress(1))
        model.weight.data = torch.zeros_like(model.weight)
    assert ckpt.load(tmp_path)["model"]["weight"].equal(expected)


def test_without_an_optimizer_a_step_must_call_before_update(tmp_path):
    with ckpt.Manager(tmp_path, every=1, overlap=True) as manager:
        manager.track(model=small_model())
        manager.after_step(ckpt.Progress(1))
        manager.before_update()
        manager.after_step(ckpt.Progress(2))
        with pytest.raises(ckpt.Error, match="did not call before_update"):
            manager.after_step(ckpt.Progress(3))
    assert steps_in(tmp_path) == [1, 3]


def test_single_calls_share_a_frozen_base(tmp_path):
    base, adapter = torch.randn(1000, 1000, device=DEVICE, requires_grad=True), torch.randn(100, 100)
    for step in range(1, 4):
        ckpt.save(tmp_path, {"base": base, "adapter": adapter.mul_(1.1)}, step=step)
    for info in ckpt.Store(tmp_path).list()[1:]:
        assert info.bytes - info.shared_bytes < 1.1 * adapter.nbytes
    assert_same(ckpt.load(tmp_path), {"base": base, "adapter": adapter})


def many_tensors():
    return {f"t{number}": torch.randn(3, 2) for number in range(300)}


@pytest.mark.parametrize(
    "odd",
    [
        torch.randn(4, 5).T,
        torch.nn.Parameter(torch.ones(2)),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([1 + 2j]).conj().imag,
        torch.eye(3).to_sparse(),
        torch.empty(0, 3),
        "no tensor",
    ],
    ids=["transposed", "parameter", "conjugate", "negated", "sparse", "empty", "text"],
)
def test_a_container_of_many_tensors_is_stored_like_any_other(tmp_path, odd):
    state = many_tensors() | {"odd": odd}
    state["tied"] = state["t0"]
    ckpt.save(tmp_path, {"dict": state, "list": list(state.values())}, step=1)
    loaded = ckpt.load(tmp_path)
    assert list(loaded["dict"]) == list(state)
    assert loaded["dict"]["tied"].data_ptr() == loaded["list"][0].data_ptr()
    torch.testing.assert_close(loaded["list"][:300], list(state.values())[:300], rtol=0, atol=0)
    for it in (loaded["dict"]["odd"], loaded["list"][300]):
        assert it == odd if isinstance(odd, str) else it.to_dense().equal(odd.to_dense())


def test_many_tensors_outlive_their_container_until_they_are_written(tmp_path):
    class Fresh:
        def state_dict(self):
            return {f"t{number}": torch.full((5000,), float(number)) for number in range(300)}

        def load_state_dict(self, state):
            pass

    with ckpt.Manager(tmp_path, async_=False) as manager:
        manager.track(fresh=Fresh())
        manager.save(manager.resume())
    assert_same(ckpt.load(tmp_path)["fresh"], Fresh().state_dict())


def test_a_save_sees_each_change_to_a_modules_structure(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Embedding(3, 2))
    optimizer = torch.optim.SGD(model.parameters())

    def add_layer():
        model.append(torch.nn.Linear(2, 1, bias=False))
        optimizer.add_param_group({"params": model[2].parameters()})

    def swap_layers():
        model[0], model[1] = model[1], model[0]

    def rename_weight():
        model[2].kernel = model[2].weight
        del model[2].weight

    with ckpt.Manager(tmp_path, every=1, overlap=True) as manager:
        manager.track(model=model, optimizer=optimizer)
        at = manager.resume()
        for change in (lambda: None, add_layer, swap_layers, rename_weight):
            optimizer.step()
            change()
            at.advance()
            manager.after_step(at)
            manager.wait()
            saved = ckpt.load(tmp_path)
            assert_same(saved["model"], dict(model.state_dict()))
            names = {it: name for name, it in model.named_parameters()}
            assert [it["param_names"] for it in saved["optimizer"]["param_groups"]] == [
                [names[it] for it in group["params"]] for group in optimizer.param_groups
            ]
