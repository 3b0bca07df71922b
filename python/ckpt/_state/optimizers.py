"""The state adapter for a torch.optim.Optimizer.

libckpt/torch/src/optimizer.cpp does the same matching for LibTorch. Both are tested against the cases in
tests/fixtures/optimizer_matching.json.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from .. import _core
from .._encoding import tensors
from .._encoding.decode import Decoder, Reader
from .._encoding.encode import PER_ELEMENT_STATE, encode
from .._encoding.nodes import entries_of
from .base import StateDictState, Undo, tensors_in
from .in_place import describe_saved
from .modules import ModuleState, match_names
from .overlap import FindChanged, SteadyTensors

# The optimizer's class name is not stored, so that C++ and Python can load each other's state. Instead, two
# optimizers count as different kinds if only one of them has one of these options.
_DISTINGUISHING_OPTIONS = frozenset(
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
# The keys of a parameter group that list its parameters. All other keys are options.
_PARAMETER_KEYS = ("params", "param_names")


def _has_standard_layout(state: Any) -> bool:
    """Whether `state` has the layout of the state_dict() of torch.optim's optimizers."""
    entries = entries_of(state) or {}
    groups = entries.get("param_groups")
    return (
        isinstance(entries.get("state"), dict)
        and isinstance(groups, list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
    )


class _StateDecoder(Decoder):
    """Decodes the state of one parameter, into the optimizer's existing tensors where possible.

    A new tensor gets the device and memory layout of its parameter, as it would from the optimizer. That
    matters because PyTorch chooses kernels by layout.
    """

    def __init__(self, reader: Reader, parameter: torch.Tensor) -> None:
        super().__init__(reader)
        self._parameter = self.neighbor = parameter

    def allocate(self, saved: _core.SavedTensor, live: Any) -> torch.Tensor:
        if not saved.shape:  # load_state_dict() moves scalars, such as step counts, to the right device.
            return super().allocate(saved, None)
        if (
            tensors.is_viewable(live)
            and tensors.same_shape_and_dtype(saved, live)
            and live.device == self._parameter.device
        ):
            existing: torch.Tensor = live
            return existing
        if saved.shape == tuple(self._parameter.shape) and tensors.is_viewable(self._parameter):
            return torch.empty_like(self._parameter, dtype=tensors.dtype_named(saved.dtype))
        return super().allocate(saved, self._parameter)


class OptimizerState(StateDictState):
    def __init__(self, optimizer: torch.optim.Optimizer, modules: list[ModuleState], overlap: bool) -> None:
        super().__init__(optimizer)
        self._modules = modules  # This list grows when more modules are tracked, so it must not be copied.
        self._steady = SteadyTensors() if overlap else None

    def _parameters(self) -> list[torch.Tensor]:
        return [it for group in self.owner.param_groups for it in group["params"]]

    def _names(self, groups: list[dict[str, Any]]) -> list[list[str]] | None:
        """Returns the parameter names of each group, or None if they have no names.

        The names come from a tracked module that has all the parameters, or else from the optimizer itself.
        """
        for module in self._modules:
            names = module.parameter_names()
            if all(id(it) in names for group in groups for it in group["params"]):
                return [[names[id(it)] for it in group["params"]] for group in groups]
        return [it["param_names"] for it in groups] if all("param_names" in it for it in groups) else None

    def _groups_for(self, saved: list[Any]) -> list[dict[str, Any]]:
        """Returns the live groups, followed by any groups that the saved run added while it trained.

        A run adds a group when it unfreezes a backbone, for example. Such a group is rebuilt from its saved
        parameter names. The optimizer itself is not changed here.
        """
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

    def live_tensors(self) -> Iterable[torch.Tensor]:
        return tensors_in(getattr(self.owner, "state", None))

    def devices(self) -> list[_core.Device]:
        return tensors.devices_of(self._parameters())

    def capture(self) -> Any:
        state = self.owner.state_dict()
        if (
            _has_standard_layout(state)
            and (names := self._names(self.owner.param_groups))
            and len(names) == len(state["param_groups"])
        ):
            groups = [
                {**group, "param_names": it} for group, it in zip(state["param_groups"], names, strict=True)
            ]
            state = {**state, "param_groups": groups}
        encoded = encode(state)
        if self._steady and _has_standard_layout(encoded):
            for key, values in encoded["state"].items():
                if type(values) is dict:
                    self._steady.mark(("state", key), state["state"][key], values)
        return encoded

    def watch(self) -> FindChanged | None:
        return self._steady.watch() if self._steady else None

    def _match(self, groups: list[Any], report_mismatch: Callable[[str, str], None]) -> list[list[Any]]:
        """Returns, for each group, the number that each live parameter has in the checkpoint.

        Parameters match by name if both sides have names, and otherwise by position.
        """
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
                    report_mismatch(path, f"has {counts}")
                numbers.append(saved["params"])
                continue
            by_name = dict(zip(match_names(labels, names[index]).values(), saved["params"], strict=True))
            for name in sorted(by_name.keys() ^ names[index]):
                where = (
                    "in the checkpoint, but not here"
                    if name in by_name
                    else "here, but not in the checkpoint"
                )
                report_mismatch(path, f"has {name} {where}")
            numbers.append([by_name.get(name) for name in names[index]])
        return numbers

    def check(self, saved: Any, check: _core.Check) -> None:
        if not _has_standard_layout(self._live()):
            super().check(saved, check)
            return
        if not _has_standard_layout(saved):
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
        if differing := sorted((saved.keys() ^ live.keys()) & _DISTINGUISHING_OPTIONS):
            check.mismatch(path, f"is from another kind of optimizer: only one has {', '.join(differing)}")
        elif isinstance(self.owner, torch.optim.Adam):
            decoupled = live.get("decoupled_weight_decay")
            if saved.get("decoupled_weight_decay", decoupled) != decoupled:
                there, here = ("Adam", "AdamW") if decoupled else ("AdamW", "Adam")
                check.mismatch(path, f"is {there}'s in the checkpoint and {here}'s here")

    def _check_shapes(
        self, path: str, saved: dict[Any, Any], parameter: torch.Tensor, check: _core.Check
    ) -> None:
        # Optimizers from other libraries may keep low-rank or packed moments under the same names.
        if not type(self.owner).__module__.startswith("torch.optim") or torch.nn.parameter.is_lazy(parameter):
            return
        for name in PER_ELEMENT_STATE.intersection(saved):
            if isinstance(saved[name], _core.SavedTensor) and saved[name].shape != tuple(parameter.shape):
                there, here = describe_saved(saved[name]), tensors.describe(parameter)
                check.mismatch(
                    f"{path}.{name}", f"is {there} in the checkpoint, and its parameter here is {here}"
                )

    def restore(self, saved: Any, loader: _core.Loader) -> None:
        live = self._live()
        if not _has_standard_layout(live):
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
        decoder = Decoder(loader)
        state = decoder.decode({key: it for key, it in saved.items() if key != "state"}, live)
        # A checkpoint from C++ or an older PyTorch may lack an option. That option keeps its live value.
        state["param_groups"] = [
            {
                **here,
                **{key: it for key, it in there.items() if key not in _PARAMETER_KEYS},
                "params": members,
            }
            for here, there, members in zip(live["param_groups"], state["param_groups"], numbers, strict=True)
        ]
        state["state"] = {
            key: _StateDecoder(loader, parameters[key])
            .share_tensors_with(decoder)
            .decode(it, self.owner.state.get(parameters[key]))
            if key in parameters
            else decoder.decode(it)
            for key, it in saved["state"].items()
        }
        loader.wait()
        load_exactly(self.owner, state, parameters)

    def mark(self) -> Undo:
        def undo() -> None:
            for parameter in self._parameters():
                parameter.grad = None

        return undo


def load_exactly(optimizer: Any, state: dict[str, Any], parameters: dict[Any, torch.Tensor]) -> None:
    """Calls load_state_dict(). `parameters` maps the numbers in `state` to the optimizer's parameters."""
    optimizer.load_state_dict(state)
    for key, parameter in parameters.items():
        _undo_casts(optimizer.state.get(parameter), state["state"].get(key))


def _undo_casts(loaded: Any, saved: Any) -> None:
    """Puts back the saved values that load_state_dict() converted.

    It casts all state to the dtype of its parameter, even the float32 moments of bfloat16 weights. It also
    mangles strings, which it treats as sequences.
    """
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
