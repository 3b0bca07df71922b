from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._encoding import tensors
from .._encoding.decode import Decoder, Reader, entries_of
from .._encoding.encode import encode
from .base import StateDictState, Undo
from .in_place import saved_form
from .modules import ModuleState, match_names
from .overlap import Changed, Steady

# No class name is stored, so that C++ and Python can share a state. These options tell the kinds apart.
_TELLING_OPTIONS = frozenset(
    [
        "amsgrad",
        "beta2_decay",
        "betas",
        "centered",
        "etas",
        "history_size",
        "lambd",
        "lr_decay",
        "momentum",
        "momentum_decay",
        "nesterov",
        "ns_steps",
        "rho",
    ]
)
_PER_ELEMENT = frozenset(
    ["exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "grad_avg", "sum"]
)
_MEMBERS = ("params", "param_names")


def _is_usual(state: Any) -> bool:
    """Whether it is laid out as torch.optim does."""
    entries = entries_of(state) or {}
    groups = entries.get("param_groups")
    return (
        isinstance(entries.get("state"), dict)
        and isinstance(groups, list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    )


class _StateDecoder(Decoder):
    """Fills the optimizer's own tensors, and puts new ones where it would: kernels go by layout."""

    def __init__(self, reader: Reader, parameter: torch.Tensor) -> None:
        super().__init__(reader)
        self._parameter = parameter

    def allocate(self, saved: _core.SavedTensor, live: Any) -> torch.Tensor:
        if not saved.shape:  # load_state_dict knows where counters go
            return super().allocate(saved, None)
        if tensors.is_plain(live) and tensors.fits(saved, live) and live.device == self._parameter.device:
            existing: torch.Tensor = live
            return existing
        if saved.shape == tuple(self._parameter.shape) and tensors.is_plain(self._parameter):
            return torch.empty_like(self._parameter, dtype=tensors.dtype_named(saved.dtype))
        return super().allocate(saved, self._parameter)


class OptimizerState(StateDictState):
    def __init__(self, optimizer: torch.optim.Optimizer, modules: list[ModuleState], overlap: bool) -> None:
        super().__init__(optimizer)
        self._modules = modules  # the tracked ones; more may follow
        self._steady = Steady() if overlap else None

    def _parameters(self) -> list[torch.Tensor]:
        return [it for group in self.owner.param_groups for it in group["params"]]

    def _names(self, groups: list[dict[str, Any]]) -> list[list[str]] | None:
        """By group: those of a tracked module that has all the parameters, else the optimizer's own."""
        for module in self._modules:
            names = module.parameter_names()
            if all(id(it) in names for group in groups for it in group["params"]):
                return [[names[id(it)] for it in group["params"]] for group in groups]
        return [it["param_names"] for it in groups] if all("param_names" in it for it in groups) else None

    def _groups_for(self, saved: list[Any]) -> list[dict[str, Any]]:
        """The live groups, and those that the run had added, as when it unfroze a backbone."""
        groups: list[dict[str, Any]] = self.owner.param_groups
        added = [it.get("param_names") for it in saved[len(groups) :]]
        taken = {id(it) for it in self._parameters()}
        for module in self._modules if added and all(added) else ():
            names = module.parameter_names()
            free = {names[id(it)]: it for it in module.module.parameters() if id(it) not in taken}
            if taken <= names.keys() and all(name in free for group in added for name in group):
                return groups + [
                    {**self.owner.defaults, "params": [free[name] for name in it]} for it in added
                ]
        return groups

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(self._parameters())

    def capture(self) -> Any:
        state = self.owner.state_dict()
        if (
            _is_usual(state)
            and (names := self._names(self.owner.param_groups))
            and len(names) == len(state["param_groups"])
        ):
            groups = [
                {**group, "param_names": it} for group, it in zip(state["param_groups"], names, strict=True)
            ]
            state = {**state, "param_groups": groups}
        encoded = encode(state)
        if self._steady and _is_usual(encoded):
            for key, values in encoded["state"].items():
                if type(values) is dict:
                    self._steady.mark(("state", key), state["state"][key], values)
        return encoded

    def watch(self) -> Changed | None:
        return self._steady.watch() if self._steady else None

    def _match(self, groups: list[Any], complain: Callable[[str, str], None]) -> list[list[Any]]:
        """By group, each live parameter's number in the checkpoint."""
        live_groups = self._groups_for(groups)
        names = self._names(live_groups)
        numbers = []
        for index, (saved, live) in enumerate(zip(groups, live_groups, strict=True)):
            path, labels = f"param_groups.{index}", saved.get("param_names") or ()
            if not names or len(set(labels)) != len(saved["params"]):
                if len(saved["params"]) != len(live["params"]):
                    counts = (
                        f"{len(saved['params'])} parameters in the checkpoint and {len(live['params'])} here"
                    )
                    complain(path, f"has {counts}")
                numbers.append(saved["params"])
                continue
            by_name = dict(zip(match_names(labels, names[index]).values(), saved["params"], strict=True))
            for name in sorted(by_name.keys() ^ names[index]):
                where = (
                    "in the checkpoint, but not here"
                    if name in by_name
                    else "here, but not in the checkpoint"
                )
                complain(path, f"has {name} {where}")
            numbers.append([by_name.get(name) for name in names[index]])
        return numbers

    def check(self, saved: Any, check: _core.Check) -> None:
        if not _is_usual(self._live()):
            super().check(saved, check)
            return
        if not _is_usual(saved):
            check.mismatch("", f"is {_core.describe(saved)} in the checkpoint and an optimizer here")
            return
        saved = entries_of(saved)
        groups, live_groups = saved["param_groups"], self._groups_for(saved["param_groups"])
        if len(groups) != len(live_groups):
            check.mismatch(
                "param_groups", f"has {len(groups)} groups in the checkpoint and {len(live_groups)} here"
            )
            return
        for index, (group, live) in enumerate(zip(groups, live_groups, strict=True)):
            self._check_kind(f"param_groups.{index}", group, live, check)
        for live, numbers in zip(live_groups, self._match(groups, check.mismatch), strict=True):
            for parameter, number in zip(live["params"], numbers, strict=False):
                self._check_shapes(
                    f"state.{number}", entries_of(saved["state"].get(number)) or {}, parameter, check
                )

    def _check_kind(self, path: str, saved: dict[str, Any], live: dict[str, Any], check: _core.Check) -> None:
        if telling := sorted((saved.keys() ^ live.keys()) & _TELLING_OPTIONS):
            check.mismatch(path, f"is from another kind of optimizer: only one has {', '.join(telling)}")
        elif isinstance(self.owner, torch.optim.Adam):
            decoupled = live.get("decoupled_weight_decay")
            if saved.get("decoupled_weight_decay", decoupled) != decoupled:
                there, here = ("Adam", "AdamW") if decoupled else ("AdamW", "Adam")
                check.mismatch(path, f"is {there}'s in the checkpoint and {here}'s here")

    def _check_shapes(
        self, path: str, saved: dict[Any, Any], parameter: torch.Tensor, check: _core.Check
    ) -> None:
        # Other optimizers keep low-rank or packed moments under the same names.
        if not type(self.owner).__module__.startswith("torch.optim") or torch.nn.parameter.is_lazy(parameter):
            return
        for name in _PER_ELEMENT.intersection(saved):
            if isinstance(saved[name], _core.SavedTensor) and saved[name].shape != tuple(parameter.shape):
                there, here = saved_form(saved[name]), tensors.form_of(parameter)
                check.mismatch(
                    f"{path}.{name}", f"is {there} in the checkpoint, and its parameter here is {here}"
                )

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        live = self._live()
        if not _is_usual(live):
            super().restore(saved, loader)
            return
        saved = entries_of(saved)
        first_added = len(self.owner.param_groups)
        for index, group in enumerate(self._groups_for(saved["param_groups"])[first_added:], first_added):
            if "param_names" in self.owner.param_groups[0]:
                group["params"] = list(
                    zip(saved["param_groups"][index]["param_names"], group["params"], strict=True)
                )
            self.owner.add_param_group(group)
        live = self._live()
        numbers = self._match(saved["param_groups"], lambda _path, _what: None)
        parameters = dict(zip((it for group in numbers for it in group), self._parameters(), strict=True))
        state = Decoder(loader).decode({key: it for key, it in saved.items() if key != "state"}, live)
        # An option that the checkpoint lacks, since C++ or an older PyTorch wrote it, keeps its value.
        state["param_groups"] = [
            {**here, **{key: it for key, it in there.items() if key not in _MEMBERS}, "params": members}
            for here, there, members in zip(live["param_groups"], state["param_groups"], numbers, strict=True)
        ]
        state["state"] = {
            key: _StateDecoder(loader, parameters[key]).decode(it, self.owner.state.get(parameters[key]))
            if key in parameters
            else Decoder(loader).decode(it)
            for key, it in saved["state"].items()
        }
        loader.wait()
        self.owner.load_state_dict(state)
        for key, parameter in parameters.items():
            _undo_casts(self.owner.state.get(parameter), state["state"].get(key))

    def mark(self) -> Undo:
        def undo() -> None:
            for parameter in self._parameters():
                parameter.grad = None

        return undo


def _undo_casts(loaded: Any, saved: Any) -> None:
    """load_state_dict casts all state to its parameter's dtype, float32 moments of bfloat16 weights too."""
    if not isinstance(loaded, dict) or not isinstance(saved, dict):
        return
    for key, value in saved.items():
        cast = loaded.get(key)
        if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor) and cast.dtype != value.dtype:
            loaded[key] = value.to(cast.device)
        elif isinstance(value, str):
            loaded[key] = value
        else:
            _undo_casts(cast, value)
