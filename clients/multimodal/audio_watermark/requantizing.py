"""Marking a recording that exists already, by choosing its tokens again under the mark's bias."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fedsim.clients.multimodal.audio_watermark.mark import Tokens, Watermark

TOLERANCE = 0.2


def requantize(mark: Watermark, distances: Iterable[ArrayLike], tolerance: float = TOLERANCE) -> Tokens:
    """Watermark existing audio by choosing its tokens again.

    Each frame takes its nearest green token if that token's error is under `1 + tolerance` times the nearest token's.

    Args:
        mark: The watermark.
        distances: For each stream, the squared distance from each frame to each token, with shape (frames, vocabulary).
            For a residual codec, use the distances of the unmarked encoding. Later streams that quantised a marked
            stream's error would undo the mark.
        tolerance: A higher value gives a stronger mark and worse sound.

    Returns:
        The tokens, with one row per stream.
    """
    if not 0 <= tolerance < math.inf:
        raise ValueError("the tolerance must be 0 or more")
    streams = []
    for stream, own in enumerate(map(np.asarray, distances)):
        tokens = own.argmin(axis=1)
        if stream < mark.streams:
            for frame, errors in enumerate(own):
                is_green = mark.bias(tokens[:frame], stream) > 0
                tokens[frame] = np.where(is_green, errors / (1 + tolerance), errors).argmin()
        streams.append(tokens)
    return np.stack(streams)
