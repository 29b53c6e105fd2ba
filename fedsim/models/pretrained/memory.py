"""How much memory training takes, estimated from a model's configuration."""

from typing import Any

import torch

from fedsim.models.pretrained.anatomy import Anatomy
from fedsim.models.pretrained.backbone import IMAGE_CLASSIFIER, Design

_COPIES_OF_TRAINED = 4
"""The weights, their gradients and Adam's two moments."""
_COPIES_OF_SCORES = 3


def describe_memory(design: Design, anatomy: Anatomy, trained: int, rows: int, size: int, keeps_all: bool) -> str:
    """The memory of one pass over full-length rows, for `fedsim check`.

    Args:
        trained: The number of parameters that train.
        size: A row's tokens, or an image's side.
        keeps_all: Whether every block keeps its activations for the backward pass.
    """
    in_blocks, itemsize = sum(matrix.inputs * matrix.outputs for matrix in anatomy.matrices), design.dtype.itemsize
    backbone = in_blocks * (design.bits / 8 if design.bits else itemsize) + (anatomy.parameters - in_blocks) * itemsize
    if design.is_convolutional(anatomy):
        each = f"{size} x {size} pixels"
        per_row = itemsize * _values_per_image(design, size) / (1 if keeps_all else max(len(anatomy.blocks), 1))
    else:
        is_image = design.kind == IMAGE_CLASSIFIER
        tokens = (size // getattr(design.config(), "patch_size", 16)) ** 2 + 1 if is_image else size
        each, per_row = f"{tokens} tokens", tokens * _bytes_per_token(design, anatomy, tokens, keeps_all)
    parts = {"backbone": backbone, "activations": rows * per_row, "trained weights": _COPIES_OF_TRAINED * 4 * trained}
    shares = ", ".join(f"{name} {count / 1e9:.2f}" for name, count in parts.items())
    return f"about {sum(parts.values()) / 1e9:.2f} GB to train on {rows} rows of {each} at once: {shares}"


def _bytes_per_token(design: Design, anatomy: Anatomy, tokens: int, keeps_all: bool) -> float:
    """A block keeps about one value for each input and output of its matrices, and two for each pair of tokens in
    each attention head."""
    config: Any = design.config().get_text_config()
    blocks, width = max(len(anatomy.blocks), 1), next((matrix.inputs for matrix in anatomy.matrices), 0)
    per_block = sum(matrix.inputs + matrix.outputs for matrix in anatomy.matrices) / blocks
    per_block += 2 * tokens * getattr(config, "num_attention_heads", 1)
    per_token: float = design.dtype.itemsize * (blocks * per_block if keeps_all else per_block + blocks * width)
    if not design.outputs:
        per_token += _COPIES_OF_SCORES * 4 * config.vocab_size / 2  # a response may be half of a row
    return per_token


def _values_per_image(design: Design, side: int) -> int:
    """The outputs of the layers that have parameters, from a pass that computes only shapes."""
    sizes: list[int] = []
    with torch.device("meta"):
        network = design.auto_class().from_config(design.config()).eval()
        for layer in network.modules():
            if list(layer.parameters()) and not list(layer.children()):
                layer.register_forward_hook(lambda _layer, _inputs, output: sizes.append(output.numel()))
        network(pixel_values=torch.zeros(1, 3, side, side, dtype=network.dtype))
    return sum(sizes)
