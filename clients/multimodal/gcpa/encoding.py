"""Embeddings from a frozen transformers model."""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedsim.toolkit.pretrained import ImageEncoder, ModelSource, TextEncoder

_ITEMS_AT_ONCE = 32


@torch.no_grad()
def encode(model: str | os.PathLike[str], items: Sequence[str] | Tensor, image_size: int | None = None) -> Tensor:
    """Embed texts or images with a frozen model from transformers, on the CPU.

    A text's embedding is the mean of its tokens. An image's is its class token, or else the mean of its positions. A
    two-tower model, such as CLIP, gives the tower's pooled output.

    Args:
        model: A name on the Hugging Face hub, or a folder.
        items: Texts, or a tensor of shape (images, channels, height, width). Pixels are floats from 0 to 1, or integers
            up to 255.
        image_size: The side to resize images to. By default it is the model's own.

    Returns:
        One row per item.
    """
    from transformers import AutoModel

    source = ModelSource.named(model)
    network = source.read(AutoModel, "weights", dtype=torch.float32).eval()
    tower = getattr(network, "vision_model" if isinstance(items, Tensor) else "text_model", None)
    network = tower or (network.get_encoder() if network.config.is_encoder_decoder else network)
    if isinstance(items, Tensor):
        processor = ImageEncoder(source)
        brightest = 1 if items.is_floating_point() else 255
        batches = (processor.pixels(images.float() / brightest, image_size) for images in items.split(_ITEMS_AT_ONCE))
        return torch.cat([_of_images(network, pixels, tower is not None) for pixels in batches])
    tokenizer = TextEncoder(source, None)
    tokens = [torch.tensor(row.ids) for row in tokenizer.encode_texts([items])]
    order = torch.tensor([len(ids) for ids in tokens]).argsort(stable=True)  # so that little is padding
    groups = ([tokens[row] for row in rows] for rows in order.split(_ITEMS_AT_ONCE))
    pooled = [_of_texts(network, group, tokenizer.padding, tower is not None) for group in groups]
    return torch.cat(pooled)[order.argsort()]


def _of_images(network: Any, pixels: Tensor, is_tower: bool) -> Tensor:
    resizing = "interpolate_pos_encoding"
    output = network(
        pixel_values=pixels, **{resizing: True} if resizing in inspect.signature(network.forward).parameters else {}
    )
    states: Tensor = output.pooler_output if is_tower else output.last_hidden_state
    if states.ndim == 3:
        return states[:, 0] if hasattr(getattr(network, "embeddings", None), "cls_token") else states.mean(dim=1)
    return states.mean(dim=(2, 3)) if states.ndim == 4 else states


def _of_texts(network: Any, tokens: list[Tensor], padding: int, is_tower: bool) -> Tensor:
    ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=padding)
    lengths = torch.tensor([len(row) for row in tokens])[:, None]
    mask = torch.arange(ids.shape[1]) < lengths
    output = network(input_ids=ids, attention_mask=mask.long())
    pooled: Tensor = output.pooler_output if is_tower else (output.last_hidden_state * mask[..., None]).sum(1) / lengths
    return pooled
