"""Marking a recording by choosing its tokens again."""

import numpy as np
import pytest

import fedsim
from fedsim.clients.multimodal.audio_watermark import Watermark, requantize
from fedsim.clients.multimodal.audio_watermark.codecs import Checked

KEY = b"k" * 16


def colours(mark, history=()):
    is_green = mark.bias(history) > 0
    return np.flatnonzero(~is_green).tolist(), np.flatnonzero(is_green).tolist()


def test_a_green_token_wins_only_within_the_tolerance():
    mark = Watermark(np.arange(16), KEY, context=0)
    (red, *_), (green, *_) = colours(mark)
    distances = np.full((3, 16), 99.0)
    distances[:, red], distances[:, green] = 10, [11.9, 12.1, 9]  # the limit is 1.2 x 10
    assert requantize(mark, [distances], 0.2).tolist() == [[green, red, green]]


def test_the_context_is_the_token_that_was_chosen_and_not_the_nearest():
    mark, distances = Watermark(np.arange(64), KEY), np.random.default_rng(0).uniform(1, 1.1, (30, 64))
    (tokens,) = requantize(mark, [distances])
    assert tokens[0] == distances[0].argmin()
    for frame in range(1, 30):
        assert tokens[frame] == min(colours(mark, tokens[:frame])[1], key=distances[frame].__getitem__)


def test_unmarked_streams_and_a_tolerance_of_zero_keep_the_nearest_tokens():
    mark, distances = Watermark(np.arange(64), KEY), np.random.default_rng(0).uniform(1, 1.1, (2, 30, 64))
    assert (requantize(mark, distances) == distances.argmin(axis=2)).all(axis=1).tolist() == [False, True]
    assert np.array_equal(requantize(mark, distances, 0), distances.argmin(axis=2))


class Plain:
    sample_rate, streams, vocabulary = 8000, 2, 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "it has no method `distances`"),
        (np.ones((2, 3, 5)), r"of shape \(3, 5\). Return 2 arrays of shape \(frames, 3\)"),
        (-np.ones((2, 5, 3)), "from 0 up"),
        (np.ones((1, 5, 3)), "streams of .* frames. Return 2 arrays"),
    ],
)
def test_a_codec_without_fit_distances_is_refused(given, message):
    codec = Plain()
    if given is not None:
        codec.distances = lambda samples: given
    with pytest.raises(fedsim.InputError, match=message):
        list(Checked(codec).distances(np.zeros(8, np.float32)))
