"""What may happen to a clip between its generator and the detector."""

import numpy as np
from scipy.signal import butter, sosfilt

from fedsim.clients.multimodal.audio_watermark.sound import Samples, resampled


def with_noise(samples: Samples, snr: float, rng: np.random.Generator) -> Samples:
    """White noise, `snr` decibels below the clip's mean power."""
    level = np.sqrt(np.mean(np.square(samples))) * 10 ** (-snr / 20)
    return np.asarray(samples + level * rng.standard_normal(len(samples)), np.float32)


def usual_edits(samples: Samples, rate: int, rng: np.random.Generator) -> dict[str, Samples]:
    """The crop keeps half, from any sample, so its frames are out of step with those that were generated."""
    half = len(samples) // 2
    start, cutoff = rng.integers(half + 1), min(3000, 0.45 * rate)
    return {
        "clean": samples,
        "lowpass": sosfilt(butter(2, cutoff, fs=rate, output="sos"), samples),
        "noise": with_noise(samples, 20, rng),
        "crop": samples[start : start + half],
        "speed": resampled(samples, 105, 100),
    }
