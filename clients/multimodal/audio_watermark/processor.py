"""The mark as a logits processor, for `generate` in transformers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessor

from fedsim.clients.multimodal.audio_watermark.mark import Watermark


class WatermarkProcessor(LogitsProcessor):
    """A logits processor that watermarks the audio tokens that transformers' `generate` samples.

    Text and control tokens get no bias.

    Args:
        mark: The watermark.
        offsets: The model's id of token 0 of each stream, for a model that writes all its streams into one sequence.
        codebooks: The number of streams, for a model like MusicGen that has one row per stream.

    Raises:
        ValueError: If the offsets or codebooks do not fit the mark.
    """

    def __init__(self, mark: Watermark, offsets: Sequence[int] = (0,), codebooks: int = 1) -> None:
        if codebooks < 1 or not offsets or min(offsets) < 0 or (codebooks > 1 and len(offsets) > 1):
            raise ValueError("give an offset of 0 or more for each stream, or one offset and the number of codebooks")
        if (np.diff(sorted(offsets)) < mark.vocabulary).any():
            raise ValueError(f"the offsets must be at least {mark.vocabulary} apart, so that an id shows its stream")
        if max(len(offsets), codebooks) < mark.streams:
            raise ValueError(f"the mark has {mark.streams} streams; give an offset for each, or set codebooks")
        self.mark, self.offsets, self.codebooks = mark, list(offsets), codebooks

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        size, rows = self.mark.vocabulary, len(input_ids)
        if max(self.offsets) + size > scores.shape[1]:
            raise ValueError(f"the model has {scores.shape[1]} tokens, too few for {size} from {max(self.offsets)} on")
        if rows % self.codebooks or len(scores) % rows:
            raise ValueError(f"{rows} rows of ids and {len(scores)} of scores do not fit {self.codebooks} codebooks")
        bias = np.zeros((rows, scores.shape[1]), np.float32)
        for row, ids in enumerate(input_ids.numpy(force=True)):
            for index, offset in enumerate(self.offsets):
                history = ids[(ids >= offset) & (ids < offset + size)] - offset
                bias[row, offset : offset + size] = self.mark.bias(history, index + row % self.codebooks)
        # Classifier-free guidance doubles the scores' rows, and the same bias on both halves passes through it.
        return scores + torch.from_numpy(bias).to(scores).repeat(len(scores) // rows, 1)
