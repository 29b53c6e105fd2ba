"""A gate on a model of transformers, outside a run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedsim import InputError
from fedsim.clients.multimodal.families import FAMILIES
from fedsim.clients.multimodal.moda.gate import Gate, masks_of
from fedsim.toolkit.pretrained import quietly, read_adapter

FILE = "gate.safetensors"


@contextmanager
def attached(model: Any, gate: Gate, input_ids: Tensor, questions: Sequence[Sequence[int]]) -> Iterator[None]:
    """Apply a gate to a vision-language model's images, within a `with` block.

    Both `model(**inputs)` and `model.generate(**inputs)` then see gated images, and gradients reach the gate. The gate
    runs once per prompt. As in the authors' code, Qwen3-VL's DeepStack features are not gated.

    Args:
        model: A LLaVA, Idefics3, SmolVLM or Qwen-VL model from transformers, with or without peft.
        gate: The gate.
        input_ids: The `input_ids` of the batch. Attach the gate again for each batch.
        questions: The token ids of each row's question alone, without special tokens.

    Raises:
        ValueError: If the model's type is not supported, or a row lacks an image or a question.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if base.config.model_type not in FAMILIES:
        raise ValueError(f"the model is a {base.config.model_type}. Use one of these kinds: {', '.join(FAMILIES)}")
    counts = (input_ids == base.config.image_token_id).sum(dim=1).tolist()
    if len(counts) != len(questions) or not all(counts) or not all(map(len, questions)):
        raise ValueError("every row of input_ids needs an image, and a question of at least one token")

    def gated(_: object, inputs: object, tokens: Tensor) -> Tensor:
        like, visual = gate.to_mask.weight, tokens.flatten(0, -2)
        if len(visual) != sum(counts):
            raise ValueError("the images are not those of input_ids. Attach the gate anew for each batch")
        text = [base.get_input_embeddings()(torch.as_tensor(ids, device=base.device)).to(like) for ids in questions]
        return tokens * torch.cat(masks_of(gate, visual.to(like).split(counts), text)).to(tokens).view_as(tokens)

    with base.get_submodule(FAMILIES[base.config.model_type].projector).register_forward_hook(gated):
        yield


@dataclass(frozen=True)
class Gated:
    model: Any
    """The user's model under peft, with the trained adapter."""
    processor: Any
    gate: Gate | None
    """None for the baseline without one."""

    @contextmanager
    def asking(self, image: Any, question: str) -> Iterator[Any]:
        """The model's inputs for a PIL image and a question, with the gate attached."""
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question.strip()}]}
        prompt, tokenizer = (
            self.processor.apply_chat_template([turn], add_generation_prompt=True),
            self.processor.tokenizer,
        )
        opens = not (tokenizer.bos_token and prompt.startswith(tokenizer.bos_token))
        inputs = self.processor(text=prompt, images=[image], add_special_tokens=opens, return_tensors="pt")
        inputs = inputs.to(self.model.device, self.model.dtype)
        if self.gate is None:
            yield inputs
            return
        asked = tokenizer(question.strip(), add_special_tokens=False)["input_ids"]
        with attached(self.model, self.gate, inputs["input_ids"], [asked]):
            yield inputs

    @torch.no_grad()
    def answer(self, image: Any, question: str, max_new_tokens: int = 64) -> str:
        """Answer a question about a PIL image, decoding greedily."""
        with self.asking(image, question) as inputs:
            written = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        return str(self.processor.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)).strip()


def save_gate(folder: Path, tensors: Mapping[str, Tensor], options: Mapping[str, Any]) -> None:
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / FILE, {"gate": json.dumps(options)})


def load(folder: str | Path, dtype: torch.dtype = torch.float32) -> Gated:
    """Load a model that a run of `moda` saved.

    Args:
        folder: A folder in the run's `gated/`, such as `gated/global`.
        dtype: The type to load the model and the gate in.

    Returns:
        An object with `model`, `processor` and `gate`. Its `answer(image, question)` generates a reply, and
        `with asking(image, question) as inputs` gives the model's inputs with the gate attached.

    Raises:
        InputError: If the folder holds no complete gated model.
    """
    from peft import PeftConfig, PeftModel
    from transformers import AutoModelForImageTextToText

    import fedsim.clients.multimodal.resnet_tower  # noqa: F401

    folder = Path(folder)
    if not (folder / "adapter_config.json").is_file():
        raise InputError(f"{folder}: it holds no gated model. Name a folder inside a run's gated/, such as global.")
    read_adapter(folder)  # peft would fall back on a pickle, or on the hub
    gate, config = (
        _read_gate(folder / FILE).to(dtype) if (folder / FILE).exists() else None,
        PeftConfig.from_pretrained(str(folder)),
    )
    with quietly():
        base = AutoModelForImageTextToText.from_pretrained(
            str(config.base_model_name_or_path), revision=config.revision, dtype=dtype
        )
        processor = FAMILIES[base.config.model_type].processor_class().from_pretrained(folder)
        return Gated(PeftModel.from_pretrained(base, folder).eval(), processor, gate)


def _read_gate(path: Path) -> Gate:
    try:
        with safe_open(path, "pt") as file, torch.device("meta"):
            gate = Gate(**json.loads(file.metadata()["gate"]))
        gate.load_state_dict(load_file(path), assign=True)
    except (OSError, SafetensorError, ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:
        raise InputError(f"{path}: not a whole gate ({error}). Copy it from the run again.") from None
    return gate.eval()
