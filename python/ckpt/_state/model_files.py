"""Describes the pretrained models among the tracked modules, so that an export needs neither them nor Python.

libckpt/src/store/model_files.hpp reads the description.
"""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .._distributed.flat_shards import clean_name
from .._types import Tagged
from .base import State
from .modules import unwrapped_name
from .outline import ModuleCache

MODEL_FILES = "ckpt.pretrained"

_PEFT_PREFIX = "base_model.model."


def _is_instance(thing: Any, module: str, name: str) -> bool:
    """A library that has not been imported has no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(thing, kind)


def _is_peft(model: Any) -> bool:
    return _is_instance(model, "peft.peft_model", "PeftModel")


def _is_transformers(model: Any) -> bool:
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def _is_pretrained(module: nn.Module) -> bool:
    return _is_transformers(module) or _is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def _pretrained_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yields the outermost pretrained models, with the prefix of their names in `module`.

    If only a part of one is a PEFT model, that part is yielded, since the whole no longer has its own names.
    """
    if _is_peft(module) or (_is_pretrained(module) and not any(map(_is_peft, module.modules()))):
        yield path, module
        return
    found = [it for name, child in module.named_children() for it in _pretrained_in(child, f"{path}{name}.")]
    yield from (it for it in found if _is_peft(it[1]) or not _is_pretrained(module))


def _as_text(settings: dict[str, Any]) -> str:
    # A set is sorted, so that all ranks store the same text.
    return (
        json.dumps(
            settings,
            indent=2,
            sort_keys=True,
            default=lambda it: sorted(it) if isinstance(it, set) else str(it),
        )
        + "\n"
    )


def _class_name(model: nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def _describe_transformers(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string()) | {"architectures": [_class_name(model)]}
    dtype = next((it.dtype for it in model.parameters() if it.is_floating_point()), torch.float32)
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(dtype).removeprefix("torch.")
    files = {"config.json": _as_text(config)}
    if model.can_generate() and model.generation_config is not None:
        files["generation_config.json"] = model.generation_config.to_json_string()
    tied = getattr(model, "all_tied_weights_keys", None) or getattr(model, "_tied_weights_keys", None) or ()
    return {"weights": "model", "files": files, "tied": sorted(tied)}


def _has_new_embeddings(model: Any, config: Any) -> bool:
    """Whether the embeddings belong in the adapter. PEFT would ask the Hub, which a save must not do."""
    targets = getattr(config, "target_modules", None) or ()
    if any(name in targets for name in ("embed_tokens", "lm_head")):
        return getattr(config, "trainable_token_indices", None) is None
    with contextlib.suppress(Exception):  # The base model's configuration may not be on this machine.
        base = type(model.config).from_pretrained(config.base_model_name_or_path, local_files_only=True)
        return bool(base.vocab_size != model.config.vocab_size)
    return False


def _adapter_names(model: Any, adapter: str) -> dict[str, str]:
    """Maps each name in the adapter's file to the name of that tensor in the checkpoint."""
    config = model.peft_config[adapter]
    if config.is_prompt_learning:
        encoder = dict(model.prompt_encoder[adapter].named_parameters())
        if list(encoder) != ["embedding.weight"] or getattr(config, "modules_to_save", None):
            raise ValueError("its prompt has to be computed")
        return {"prompt_embeddings": f"prompt_encoder.{adapter}.embedding.weight"}
    # PEFT chooses among stand-ins, so that it neither gathers shards nor touches a weight.
    live = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    stand_ins = {
        clean_name(unwrapped_name(model, name)): torch.empty(it.shape, device="meta")
        for name, it in live.items()
    }
    names = {id(it): name for name, it in stand_ins.items()}
    with warnings.catch_warnings(action="ignore"):
        chosen = sys.modules["peft"].get_peft_model_state_dict(
            model, stand_ins, adapter, save_embedding_layers=_has_new_embeddings(model, config)
        )
    if not all(id(it) in names for it in chosen.values()):
        raise ValueError("some of its tensors have to be computed")
    prefix = "" if _is_peft(model) else _PEFT_PREFIX
    return {prefix + name: names[id(it)] for name, it in chosen.items()}


def _first_adapter_layer(modules: list[nn.Module]) -> Any:
    return next(
        (it for it in modules if _is_instance(it, "peft.tuners.tuners_utils", "BaseTunerLayer")), None
    )


class _Model:
    """One pretrained model. What takes long to find out is kept until its modules change."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._facts: ModuleCache[tuple[Any, dict[Any, dict[str, str]]]] = ModuleCache(
            model, lambda modules: (_first_adapter_layer(modules), {})
        )

    def _describe_adapter(self, active: list[str], known: dict[Any, dict[str, str]]) -> dict[str, Any]:
        model = self._model
        if len(active) != 1:
            raise ValueError(f"it has {len(active)} active adapters")
        (adapter,) = active
        # AdaLoRA prunes its tensors once it has a pattern of ranks.
        key = adapter, bool(getattr(model.peft_config[adapter], "rank_pattern", None))
        if key not in known:
            known[key] = _adapter_names(model, adapter)
        base = model.get_base_model() if _is_peft(model) else model
        config = model.peft_config[adapter].to_dict() | {"inference_mode": True}
        config["base_model_name_or_path"] = (
            config["base_model_name_or_path"] or getattr(base, "name_or_path", None) or None
        )
        if config["task_type"] is None:
            config["auto_mapping"] = {
                "base_model_class": _class_name(base),
                "parent_library": type(base).__module__,
            }
        return {
            "weights": "adapter_model",
            "files": {"adapter_config.json": _as_text(config)},
            "renamed": known[key],
        }

    def describe(self) -> dict[str, Any]:
        model = self._model
        try:
            layer, known = self._facts.get() if "peft" in sys.modules else (None, {})
            if (owner := model if _is_peft(model) else layer) is not None:
                return self._describe_adapter(owner.active_adapters, known)
            if _is_transformers(model):
                return _describe_transformers(model)
            config = json.loads(model.to_json_string()) | {"_class_name": _class_name(model)}
            return {"weights": "diffusion_pytorch_model", "files": {"config.json": _as_text(config)}}
        except Exception as error:  # No fault in a library may keep the weights from the disk.
            return {"problem": f"it can't be exported ({error}); resume it and call save_pretrained()"}


class ModelFiles(State):
    """Captures the descriptions, by each model's dotted path in the state. The core never restores them."""

    def __init__(self, keeps_wrappers: bool = False) -> None:
        """`keeps_wrappers` says that the saved names have the "module" that DDP adds."""
        self._keeps_wrappers = keeps_wrappers
        self.models: dict[str, _Model] = {}

    def add(self, name: str, thing: Any) -> None:
        if not isinstance(thing, nn.Module):
            return
        for prefix, model in _pretrained_in(thing):
            saved = (
                prefix.replace("_orig_mod.", "") if self._keeps_wrappers else unwrapped_name(thing, prefix)
            )
            self.models[f"{name}.{clean_name(saved)}".removesuffix(".")] = _Model(model)

    def capture(self) -> Any:
        return Tagged(MODEL_FILES, {path: it.describe() for path, it in self.models.items()})

    def survey(self) -> None:
        pass
