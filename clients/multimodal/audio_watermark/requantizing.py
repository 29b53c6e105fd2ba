"""Marking a recording that exists already, by choosing its tokens again under the mark's bias."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fedsim.clients.multimodal.audio_watermark.mark import Tokens, Watermark

TOLERANCE = 0.2


def requantize(mark: Watermark, distances: Iterable[ArrayLike], tolerance: float = TOLERANCE) -> Tokens:
    """Each frame takes its nearest green token if that has under 1 + `tolerance` times the nearest token's error.

    `distances` has, for each stream, the squared distance from each frame to each token: (frames, vocabulary). The
    rule is a greedy generator with the logits -log(distance) and the bias log(1 + tolerance).

    A residual codec's distances are those of its unmarked encoding. If its later streams quantised what a marked one
    leaves, they would move the sound back to the original, and the mark would be lost.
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
