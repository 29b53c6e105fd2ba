"""Adapters on disk, in peft's format."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError

from fedsim.common.errors import SettingError
from fedsim.common.parts import Weights, own
from fedsim.models.pretrained.anatomy import Matrix
from fedsim.models.pretrained.backbone import CAUSAL, SEQ2SEQ, TEXT_CLASSIFIER, Design
from fedsim.models.pretrained.experts import A, B

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TASKS = {CAUSAL: "CAUSAL_LM", SEQ2SEQ: "SEQ_2_SEQ_LM", TEXT_CLASSIFIER: "SEQ_CLS"}
_NOT_PLAIN = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "target_parameters")


@dataclass(frozen=True)
class Adapter:
    factors: Weights
    others: Weights
    """Whole layers that replace the backbone's, such as the head."""
    scale: float
    base: str | None

    @property
    def rank(self) -> int:
        return len(next(tensor for name, tensor in self.factors.items() if name.endswith(A)))

    @property
    def matrices(self) -> list[str]:
        return [name.removesuffix(A) for name in self.factors if name.endswith(A)]

    def without(self, blocks: Sequence[str]) -> "Adapter":
        """A copy without the factors in these blocks, unless it has no others."""
        inside = tuple(f"{block}." for block in blocks)
        kept = {name: tensor for name, tensor in self.factors.items() if not name.startswith(inside)}
        return replace(self, factors=kept) if kept else self


def write_adapter(
    folder: Path, adapter: Adapter, design: Design, matrices: Sequence[Matrix], modules: list[str], dropout: float
) -> None:
    from peft import LoraConfig

    config = LoraConfig(
        task_type=_TASKS.get(design.kind),
        base_model_name_or_path=adapter.base,
        revision=design.source.commit,
        inference_mode=True,
        r=adapter.rank,
        lora_alpha=adapter.scale * adapter.rank,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=adapter.matrices,
        fan_in_fan_out=matrices[0].is_transposed,
        modules_to_save=modules or None,
    )
    config.target_modules = adapter.matrices  # peft makes it a set, whose order differs from run to run
    config.save_pretrained(str(folder))
    tensors = {f"{name}.weight": tensor for name, tensor in adapter.factors.items()} | adapter.others
    content = safetensors.torch.save({_PREFIX + name: own(t.cpu()) for name, t in tensors.items()}, {"format": "pt"})
    (folder / _TENSORS).write_bytes(content)


def read_adapter(folder: Path) -> Adapter:
    """Read a plain LoRA adapter in peft's format.

    Args:
        folder: The folder with `adapter_config.json` and `adapter_model.safetensors`.

    Returns:
        The LoRA `factors`, any `others` such as the head, the `scale`, and the name of the `base` model.

    Raises:
        SettingError: If the files are missing or damaged, or the adapter is a variant such as DoRA.
    """
    if not (folder / _CONFIG).is_file():
        inside = sorted(path.parent for path in folder.glob(f"**/{_CONFIG}")) if folder.is_dir() else []
        fix = f"Name one adapter, such as {inside[0]}." if inside else "Name a folder that peft or fedsim has saved."
        raise SettingError("model.init", f"there is no {folder / _CONFIG}. {fix}")
    try:
        config: dict[str, Any] = dict(json.loads((folder / _CONFIG).read_bytes()))
        tensors = safetensors.torch.load((folder / _TENSORS).read_bytes())
        odd = [key for key in _NOT_PLAIN if config.get(key)]
        if config["peft_type"] != "LORA" or config.get("bias", "none") != "none" or odd:
            cause = ", ".join(odd) or "see its peft_type and bias"
            raise SettingError("model.init", f"{folder} is not a plain LoRA adapter ({cause}). Name one that is.")
        scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
        named = {name.removeprefix(_PREFIX): tensor for name, tensor in tensors.items()}
        factors = {
            name[: -len(".weight")]: t for name, t in named.items() if name.endswith((f"{A}.weight", f"{B}.weight"))
        }
        if not any(name.endswith(A) for name in factors) or not all(t.isfinite().all() for t in named.values()):
            raise ValueError("it has no LoRA factors, or values that are not finite")
    except (OSError, ValueError, TypeError, KeyError, ZeroDivisionError, RecursionError, SafetensorError) as error:
        raise SettingError("model.init", f"the adapter in {folder} cannot be read ({error}). Save it again.") from None
    others = {name: tensor for name, tensor in named.items() if name.removesuffix(".weight") not in factors}
    return Adapter(factors, others, scale, config.get("base_model_name_or_path"))
