"""Modules with load hooks, versions or loading of their own, and modules after to_empty()."""

import copy
import io

import pytest
import torch
from subclass_tensors import Labelled, Scaled
from support import assert_same, resume_tracked, run_ckpt, save_tracked, small_model, train_steps, warnings_in
from torch import nn
from torch.ao import quantization
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ckpt


def quantization_aware(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 8), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model.train())


def test_a_quantization_aware_model_goes_on_bit_for_bit_also_after_a_rollback(tmp_path, caplog):
    def train(folder, last, seed):
        model = quantization_aware(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        with ckpt.Manager(folder, every=1, overlap=True) as manager:
            manager.track(model=model, optimizer=optimizer)
            at = manager.resume()
            while at.step < last:
                train_steps(model, optimizer, 1)
                at.advance()
                manager.after_step(at)
        return model.state_dict()

    whole = train(tmp_path, 4, seed=0)
    ckpt.Store(tmp_path).rollback(2)
    assert_same(train(tmp_path, 4, seed=1), whole)
    assert warnings_in(caplog) == []


def test_a_converted_model_resumes_and_exports_with_its_versions(tmp_path):
    def converted(seed):
        model = quantization_aware(seed)
        model(torch.randn(6, 4))
        return quantization.convert(model.eval())

    model, rows = converted(0), torch.randn(3, 4)
    save_tracked(tmp_path / "tracked", model=model)
    ckpt.save(tmp_path / "saved", {"model": model.state_dict()}, step=1)
    for run in ("tracked", "saved"):
        run_ckpt("export", tmp_path / run, "-o", tmp_path / f"{run}.pt")
        resumed, loaded, exported = converted(1), converted(1), converted(1)
        resume_tracked(tmp_path / run, model=resumed)
        loaded.load_state_dict(ckpt.load(tmp_path / run)["model"])
        exported.load_state_dict(torch.load(tmp_path / f"{run}.pt")["model"])
        assert_same([it(rows) for it in (resumed, loaded, exported)], [model(rows)] * 3)


class Growing(nn.Module):
    def __init__(self, seen=None):
        super().__init__()
        self.register_buffer("seen", seen)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.seen = torch.zeros_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *rest)


WRAPPERS = {
    "plain": lambda it: it,
    "compiled": lambda it: torch.compile(it, backend="eager"),
    "checkpointed": checkpoint_wrapper,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_buffer_that_appears_late_is_left_to_its_module(tmp_path, wrap):
    model = nn.Sequential(nn.Linear(2, 2), Growing(torch.arange(3)))
    save_tracked(tmp_path, model=model)
    other = nn.Sequential(nn.Linear(2, 2), Growing())
    resume_tracked(tmp_path, model=wrap(nn.Sequential(wrap(other[0]), wrap(other[1]))))
    assert_same(other.state_dict(), model.state_dict())


def test_the_rest_of_the_model_is_still_checked_first_and_read_in_place(tmp_path, monkeypatch):
    save_tracked(tmp_path, model=nn.Sequential(nn.Linear(2, 2), Growing(torch.arange(3))))
    other = nn.Sequential(nn.Linear(2, 5), Growing())
    with pytest.raises(ckpt.Error, match=r"nothing was restored(.|\n)*model\.0\.weight is float32\[2, 2\]"):
        resume_tracked(tmp_path, model=other)
    assert other[1].seen is None
    other[0], given = nn.Linear(2, 2), {}
    load = nn.Module._load_from_state_dict
    monkeypatch.setattr(other, "_load_from_state_dict", lambda *it: given.update(it[0]) or load(other, *it))
    other._load_from_state_dict.__module__ = load.__module__
    resume_tracked(tmp_path, model=other)
    assert given["0.weight"] is other[0].weight


def test_a_hook_may_rename_swap_and_keep_entries(tmp_path, caplog):
    def hook(module, state, prefix, *_):
        state["a.weight"], state["b.weight"] = state["b.weight"], state["a.weight"]
        state["a.bias"], state["b.bias"] = state.pop("old.bias"), module.b.bias

    saved = {name: torch.randn(2, 2) for name in ("a.weight", "b.weight")}
    saved |= {"old.bias": torch.randn(2), "b.bias": torch.randn(2)}
    ckpt.save(tmp_path, {"model": saved}, step=1)
    model = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    model.register_load_state_dict_pre_hook(hook)
    kept = model.b.bias.clone()
    resume_tracked(tmp_path, {"skip": "rng"}, model=model)
    expected = [saved["b.weight"], saved["old.bias"], saved["a.weight"], kept]
    assert_same(list(model.state_dict().values()), expected)
    assert warnings_in(caplog) == []


def test_a_post_hook_may_excuse_names_and_sees_the_restored_weights(tmp_path):
    def hook(module, keys):
        keys.missing_keys.clear()
        keys.unexpected_keys.clear()
        module.total = module.weight.sum().item()

    ckpt.save(tmp_path, {"model": {"weight": torch.ones(2, 2), "gone": torch.ones(1)}}, step=1)
    model = nn.Linear(2, 2)
    model.register_load_state_dict_post_hook(hook)
    resume_tracked(tmp_path, model=model)
    assert model.total == 4


class Adapters(nn.Sequential):
    """Saves only its last layer, and its methods take no options."""

    def state_dict(self):
        return {"tuned": self[1].state_dict()}

    def load_state_dict(self, state):
        self[1].load_state_dict(state["tuned"])


def test_a_modules_own_methods_decide_what_fits(tmp_path, caplog):
    model, other = (Adapters(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    save_tracked(tmp_path, model=model)
    resume_tracked(tmp_path, model=other)
    assert_same(other.state_dict(), model.state_dict())
    assert warnings_in(caplog) == []
    with pytest.raises(ckpt.Error, match=r"Adapters refuses it(.|\n)*size mismatch") as refusal:
        resume_tracked(tmp_path, model=Adapters(nn.Linear(2, 2), nn.Linear(2, 3)))
    assert refusal.value.code == "mismatch"


def test_a_lenient_module_says_what_it_has_left_or_converted(tmp_path, caplog):
    class Lenient(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict(state, strict=False)

    save_tracked(tmp_path, model=nn.Linear(2, 2, bias=False))
    resume_tracked(tmp_path, model=Lenient(2, 2).half())
    assert warnings_in(caplog) == [
        "model: load_state_dict() has left bias as it was",
        "model: weight is float32 in the checkpoint, and was converted to float16",
    ]


def versioned(version, name="scale"):
    class Versioned(nn.Module):
        _version = version

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_as = metadata["version"]
            state[prefix + name] = state.pop(next(iter(state)))
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    module = Versioned()
    module.register_buffer(name, torch.ones(1))
    return nn.Sequential(module)


def test_a_module_sees_the_version_that_saved_it(tmp_path, caplog):
    for version in (1, 2, 3):
        save_tracked(run := tmp_path / str(version), model=WRAPPERS["compiled"](versioned(version)))
        resume_tracked(run, model=(model := versioned(3)))
        assert model[0].loaded_as == version
    assert warnings_in(caplog) == []
    assert run_ckpt("export", run, "--only", "model", "-o", tmp_path / "out.safetensors").stderr == ""


def test_a_checkpoint_without_versions_is_judged_by_its_names(tmp_path, caplog):
    ckpt.save(tmp_path, {"model": {"0.scale": torch.ones(1)}}, step=1)
    same, renamed = versioned(2), versioned(2, "gain")
    resume_tracked(tmp_path, {"skip": "rng"}, model=renamed)
    assert (renamed[0].loaded_as, warnings_in(caplog)) == (1, [])
    resume_tracked(tmp_path, {"skip": "rng"}, model=same)
    assert same[0].loaded_as == 2 and "does not say which version of Versioned" in warnings_in(caplog)[0]


def test_pytorchs_own_conversions_of_old_states_are_accepted(tmp_path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    state = {name: it for name, it in old.state_dict().items() if "num_batches" not in name}
    ckpt.save(tmp_path, {"model": state}, step=1)
    new = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), nn.BatchNorm1d(2))
    resume_tracked(tmp_path, model=new)
    assert_same(new[0].weight, old[0].weight)


def test_an_ordinary_model_is_stored_as_its_tensors_alone(tmp_path):
    model = small_model()
    model[0].bias = nn.Parameter(torch.ones(8).as_subclass(Labelled))
    save_tracked(tmp_path, model=model)
    ckpt.save(tmp_path, {"model": model.state_dict()}, step=2)
    for index in tmp_path.glob("*/*.index"):
        assert b"torch.metadata" not in index.read_bytes() and b"Labelled" not in index.read_bytes()


def test_a_lazy_module_may_be_saved_before_its_first_pass(tmp_path):
    model, other = (nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()) for _ in range(2))
    model[0](torch.ones(1, 3))
    save_tracked(tmp_path, model=model)
    resume_tracked(tmp_path, model=other)
    assert_same(other[0].state_dict(), model[0].state_dict())
    assert other[1].has_uninitialized_params()


def test_a_weight_of_a_tensor_subclass_is_read_in_place(tmp_path):
    def make(value, size=2):
        layer = nn.Linear(2, 2)
        layer.weight = nn.Parameter(Scaled(torch.full((size, 2), value), 0.5), requires_grad=False)
        return layer

    model, other = make(1), make(2)
    save_tracked(tmp_path, model=model, alone=make(3).weight)
    codes, alone = other.weight.codes, make(4).weight
    resume_tracked(tmp_path, model=other, alone=alone)
    assert_same([codes, other.bias, alone.codes], [model.weight.codes, model.bias, make(3).weight.codes])
    for wrong in (make(1, size=3), nn.Linear(2, 2)):
        with pytest.raises(ckpt.Error, match=r"model\.weight is .*subclass"):
            resume_tracked(tmp_path, model=wrong, alone=alone)


def test_extra_state_may_be_a_stream(tmp_path):
    class Streamed(nn.Linear):
        def get_extra_state(self):
            return io.BytesIO(self.note)

        def set_extra_state(self, state):
            self.note = state.read()

    model, other = Streamed(1, 1), Streamed(1, 1)
    model.note, other.note = b"saved", b""
    save_tracked(tmp_path, model=model)
    resume_tracked(tmp_path, model=other)
    assert other.note == b"saved"


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(4, 9, bias=False)
        self.tie()
        self.compute_buffers()

    def tie(self):
        self.head.weight = self.embedding.weight

    def compute_buffers(self):
        self.register_buffer("frequencies", 0.5 ** torch.arange(8.0), persistent=False)
        self.register_buffer("mask", torch.full((4, 4), -torch.inf).triu(1), persistent=False)
        self.register_buffer("segments", torch.zeros(4, dtype=torch.int64), persistent=False)


def emptied():
    """In deterministic mode, PyTorch fills new memory with NaN, so the test does not depend on the heap."""
    with torch.device("meta"):
        model = Tied()
    torch.use_deterministic_algorithms(True)
    try:
        return model.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("is_start", [True, False])
def test_what_to_empty_has_undone_is_reported_until_it_is_repaired(tmp_path, caplog, is_start):
    def warnings_for(model):
        caplog.clear()
        options = {"init_from": tmp_path / "base"} if is_start else {}
        resume_tracked(tmp_path / (f"run{id(model)}" if is_start else "base"), options, model=model)
        return warnings_in(caplog)

    save_tracked(tmp_path / "base", model=Tied())
    untouched, tied, computed, repaired, zeroed = (emptied() for _ in range(5))
    for model in (tied, repaired, zeroed):
        model.tie()
    for model in (computed, repaired):
        model.compute_buffers()
    for tensor in (*zeroed.parameters(), *zeroed.buffers()):
        tensor.data.zero_()
    ties, buffers = warnings_for(untouched)
    assert "head.weight and embedding.weight are tied in the checkpoint" in ties
    assert "buffers frequencies, mask, segments seem to be uninitialized" in buffers
    assert warnings_for(tied) == warnings_for(zeroed) == [buffers]
    assert warnings_for(computed) == [ties]
    fine = [repaired, Tied(), copy.deepcopy(Tied()), Tied().double().float()]
    fine.append(copy.deepcopy(Tied()))
    fine[-1].frequencies.fill_(-1e30)
    assert [warnings_for(it) for it in fine] == [[]] * 5
