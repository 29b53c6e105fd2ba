"""How much memory training takes, roughly."""

from typing import Any

from fedsim.models.pretrained.anatomy import Anatomy
from fedsim.models.pretrained.backbone import CAUSAL, Design

_COPIES_OF_ADAPTER = 4
"""The weights, their gradients and Adam's two moments."""
_COPIES_OF_SCORES = 3


def estimate(
    design: Design, anatomy: Anatomy, trained: int, rows: int, tokens: int, checkpointing: bool
) -> dict[str, float]:
    """Bytes for one pass over full-length rows. A block keeps about one value for each input and output of its
    matrices, and two for each pair of tokens in each attention head."""
    config: Any = design.config().get_text_config()
    size = design.dtype.itemsize
    in_blocks = sum(matrix.inputs * matrix.outputs for matrix in anatomy.matrices)
    frozen = in_blocks * (design.bits / 8 if design.bits else size) + (anatomy.parameters - in_blocks) * size
    blocks, width = len(anatomy.blocks), anatomy.matrices[0].inputs
    per_block = sum(matrix.inputs + matrix.outputs for matrix in anatomy.matrices) / blocks
    per_block += 2 * tokens * getattr(config, "num_attention_heads", 1)
    per_token = size * (per_block + blocks * width if checkpointing else blocks * per_block)
    if design.kind == CAUSAL:
        per_token += _COPIES_OF_SCORES * 4 * config.vocab_size / 2  # a response may be half of a row
    return {"backbone": frozen, "activations": rows * tokens * per_token, "adapter": _COPIES_OF_ADAPTER * 4 * trained}
