"""WAV files in and out, as mono samples from -1 to 1."""

import io
import logging
import os
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.io import wavfile
from scipy.signal import resample_poly

from fedsim import InputError

logger = logging.getLogger("fedsim")

Samples = NDArray[np.float32]

SUFFIXES = (".wav",)
RATES = range(1000, 384_001)
LONGEST_SECONDS, LARGEST_MB = 600, 512
_LOUDEST = 100
"""Float files may pass 1 a little. Far beyond it they hold whole-number levels, which would be misread."""


def read_wav(path: str | os.PathLike[str], rate: int | None = None) -> Samples:
    """Read a WAV file as the mean of its channels, resampled to `rate` if that is given."""
    found, samples = _parse(Path(path), warn=rate is None)
    if found not in RATES:
        raise InputError(f"{path}: its sample rate is {found:,} Hz. Save it at {RATES[0]:,} to {RATES[-1]:,} Hz.")
    if not samples.size:
        raise InputError(f"{path}: it holds no samples. Remove it.")
    if len(samples) > LONGEST_SECONDS * found:
        raise InputError(f"{path}: it lasts {len(samples) / found:,.0f} s, and the limit is {LONGEST_SECONDS}. Cut it.")
    if samples.dtype.kind == "f" and not np.abs(samples).max() <= _LOUDEST:
        raise InputError(f"{path}: its samples are NaN, or far outside -1 to 1. Scale them, and save it again.")
    half = 1 if samples.dtype.kind == "f" else 2 ** (8 * samples.itemsize - 1)
    mono = samples.reshape(len(samples), -1).mean(axis=1, dtype=np.float32) / half - (samples.dtype.kind == "u")
    return resampled(mono, found, rate or found)


def _parse(path: Path, warn: bool) -> tuple[int, NDArray[np.generic]]:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size > LARGEST_MB * 2**20:
                raise InputError(f"{path}: it exceeds the limit of {LARGEST_MB} MiB. Cut it.")
            content = io.BytesIO(file.read(LARGEST_MB * 2**20))  # in memory, a false length cannot ask for more
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rate, samples = wavfile.read(content)
    except Exception as error:  # scipy raises several kinds for a damaged header
        cause = str(error).partition(". ")[0].rstrip(".") if isinstance(error, ValueError) else "its header is damaged"
        raise InputError(f"{path}: it is not a readable WAV file ({cause}). Save it as PCM or float WAV.") from None
    if warn and any("EOF" in str(each.message) for each in caught):
        logger.warning("%s is shorter than its header says. What it holds is used.", path)
    return rate, samples


def wav_bytes(samples: Samples, rate: int) -> bytes:
    """Encode samples as a 16-bit PCM WAV file."""
    content = io.BytesIO()
    wavfile.write(content, rate, np.clip(np.round(samples * 2**15), -(2**15), 2**15 - 1).astype(np.int16))
    return content.getvalue()


def resampled(samples: Samples, old_rate: int, new_rate: int) -> Samples:
    return np.asarray(resample_poly(samples, new_rate, old_rate), np.float32)
