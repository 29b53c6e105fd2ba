"""What the demos share: handwritten digits as images in rows, and a small LLaVA model that sees through ResNet-18."""

import io
import logging
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim import TrainSettings, optimizing
from fedsim.clients.multimodal.feeding import Fed
from fedsim.toolkit.data import ARRAY_LABEL, Reading, cached_folder, find_origin
from fedsim.toolkit.pretrained import find_source, quietly
from fedsim.toolkit.randomness import keyed_globals

logger = logging.getLogger("fedsim")

Digits = Literal["digits", "mnist"]
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SIDE = 64
TOWER_TYPE = "fedsim_resnet_tower"

_TOWER, _STAGES = "microsoft/resnet-18", 3
"""The fourth stage keeps too little of which colour a stroke has."""
_SCALE: dict[str, Any] = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_TRAINING_DIGITS = 1400
"""The training split of scikit-learn's 1,797 digits, which have no split of their own."""
_SPECIAL = ("<pad>", "<unk>", "<end>", "<image>")
_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }} "
    "{% endfor %}{{ '<end>' if m.role == 'assistant' else '' }}{% endfor %}"
)


class Written(NamedTuple):
    images: NDArray[np.uint8]
    labels: NDArray[np.int64]


@cache
def handwriting(name: str) -> dict[str, Written]:
    """The digits of the training and test splits, which share no image."""
    source = find_origin("data.options.digits", name, Path.cwd()).read(Reading())
    splits = []
    for sheet in (source.sheets[0], *source.test[:1]):
        x = np.asarray(sheet.x)
        x = x if x.dtype == np.uint8 else (x * 255).round().astype(np.uint8)
        splits.append(Written(x.reshape(len(x), *x.shape[-2:]), sheet.cells[ARRAY_LABEL].to_numpy().astype(np.int64)))
    if len(splits) == 1:
        images, labels = splits[0]
        splits = [Written(images[part], labels[part]) for part in np.s_[:_TRAINING_DIGITS, _TRAINING_DIGITS:]]
    return dict(zip(("train", "test"), splits, strict=True))


def as_cell(pixels: NDArray[np.uint8]) -> str:
    """An image as text, so that the rows need no files."""
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def _word_processor(words: Iterable[str]) -> Any:
    """A token for each word, and four for an image."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import CLIPImageProcessorPil, LlavaProcessor, PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(dict.fromkeys([*_SPECIAL, *words]))}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    special = dict(zip(("pad_token", "unk_token", "eos_token"), _SPECIAL, strict=False))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens={"image_token": "<image>"}, **special
    )
    images = CLIPImageProcessorPil(size={"height": SIDE, "width": SIDE}, do_center_crop=False, **_SCALE)
    return LlavaProcessor(images, tokenizer, SIDE // 2, "full", _TEMPLATE)


def small_llava(words: Iterable[str], layers: int, width: int, cells: int = 1, **llama: Any) -> tuple[Any, Any]:
    """A network with the pretrained tower, and a random projector and language model; and its processor."""
    from transformers import AutoModel, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    from fedsim.clients.multimodal.resnet_tower import ResNetTowerConfig

    resnet, processor = find_source(_TOWER, None).read(AutoModel, "weights"), _word_processor(words)
    stages = {name: getattr(resnet.config, name)[:_STAGES] for name in ("depths", "hidden_sizes")}
    language = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 2 * width, **llama}
    language |= {"num_attention_heads": 4, "max_position_embeddings": 64, "vocab_size": len(processor.tokenizer)}
    config = LlavaConfig(
        vision_config=ResNetTowerConfig.from_dict(stages | {"layer_type": "basic", "cells": cells}),
        text_config=LlamaConfig.from_dict(language | {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 2}),
        image_token_index=_SPECIAL.index("<image>"),
        image_seq_length=4,
        vision_feature_select_strategy="full",
        vision_feature_layer=-1,
    )
    network = LlavaForConditionalGeneration(config)
    network.model.vision_tower.load_state_dict(resnet.state_dict(), strict=False)
    return network.requires_grad_(False).eval(), processor


@torch.no_grad()
def calibrate(network: Any, processor: Any, images: Sequence[NDArray[np.uint8]]) -> Tensor:
    """Standardise the tower's tokens on these images, and return their tokens with shape (images, 4, 1024).

    Raw ones differ so little from image to image that a few hundred steps learn almost nothing from them.
    """
    from PIL import Image

    parts = ([Image.fromarray(image) for image in images[start : start + 64]] for start in range(0, len(images), 64))
    pixels = (processor.image_processor(part, return_tensors="pt")["pixel_values"] for part in parts)
    tower = network.model.vision_tower
    raw = torch.cat([tower(part).last_hidden_state for part in pixels])
    tower.centre.copy_(raw.mean(dim=0))
    spread = (raw - tower.centre).std(dim=(0, 1))
    tower.spread.copy_(spread + spread.mean())
    standardised: Tensor = (raw - tower.centre) / tower.spread
    return standardised


def showing(network: Any, features: Tensor) -> tuple[Fed, list[list[int]]]:
    """The network with these images in it, and the ids of each."""
    ids = -1 - torch.arange(features.shape[:2].numel()).view(features.shape[:2])
    return Fed(network, network.model.multi_modal_projector(features.flatten(0, 1))), ids.tolist()


def pretrain(network: Any, loss: Callable[[], Tensor], steps: int, rate: float) -> None:
    """Train everything but the vision tower with AdamW. The learning rate falls over the last third."""
    tensors = {name: tensor for name, tensor in network.named_parameters() if "vision_tower" not in name}
    with torch.enable_grad(), optimizing(tensors, TrainSettings(optimizer="adamw"), {}, rate) as optimizer:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (steps - step) / steps)
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()


def demo_folder(name: str, build: Callable[[], tuple[Any, Any]]) -> Path:
    """The cached folder of a demo's network and processor. It is built once, so a new recipe needs a new name."""
    import fedsim.clients.multimodal.resnet_tower  # noqa: F401

    def fill(folder: Path) -> None:
        logger.info("Building the demo's model %s, which is then kept in the cache.", name)
        with keyed_globals(0, name), quietly():
            for part in build():
                part.save_pretrained(folder)

    return cached_folder(name, fill)
