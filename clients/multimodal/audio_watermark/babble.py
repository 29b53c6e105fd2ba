"""Made-up speech for the demo: a buzz and a hiss, shaped by the resonances of a chain of vowels and consonants."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.ndimage import uniform_filter1d

from fedsim import Written
from fedsim.clients.multimodal.audio_watermark.sound import Samples
from fedsim.toolkit.randomness import stream

VOICE, UTTERANCE, SECONDS = "voice", "made_up_utterance", "seconds"
RATE, _HOP = 16_000, 160
# Three resonances in hertz, then the levels of the buzz and of the hiss.
_VOWELS = np.array(
    [
        (*resonances, 1, 0.01)
        for resonances in [
            *((280, 2250, 2950), (400, 1950, 2550), (550, 1800, 2500), (680, 1700, 2400), (720, 1100, 2450)),
            *((580, 860, 2400), (440, 1030, 2250), (310, 880, 2250), (630, 1200, 2400), (490, 1350, 1700)),
        ]
    ]
)
_CONSONANTS = np.array(
    [
        *((250, 1000, 2200, 0.3, 0), (250, 1600, 2600, 0.3, 0), (350, 1100, 2800, 0.5, 0), (320, 700, 2200, 0.5, 0)),
        *((4500, 5800, 7000, 0, 0.2), (2400, 3300, 4800, 0, 0.25), (1400, 4000, 6500, 0, 0.06)),
        *((280, 4400, 6000, 0.2, 0.12), (600, 1500, 2500, 0, 0.08), (400, 1500, 2500, 0, 0.002)),
    ]
)


def utterances(
    count: Annotated[int, Field(ge=1, le=10_000)] = 150, seconds: Annotated[int, Field(ge=1, le=60)] = 4
) -> list[dict[str, Any]]:
    """Rows that stand for clips, in six voices."""
    return [{VOICE: number % 6, UTTERANCE: number, SECONDS: seconds} for number in range(count)]


def spoken(cells: Written) -> Iterator[Samples]:
    """The clips of such rows."""
    return map(speak, cells.texts(VOICE), cells.texts(UTTERANCE), map(int, cells.numbers(SECONDS)))


def speak(voice: str, utterance: str, seconds: int) -> Samples:
    pitch, size = stream(0, "voice", voice).uniform((90, 0.88), (240, 1.12))
    rng, frames = stream(0, "utterance", utterance), seconds * RATE // _HOP + 1
    syllables = np.stack([rng.choice(sounds, frames // 10) for sounds in (_CONSONANTS, _VOWELS)], axis=1)
    sounds = syllables.reshape(-1, 5) * rng.lognormal(0, [0.04, 0.04, 0.04, 0.3, 0.3], (2 * len(syllables), 5))
    track = uniform_filter1d(sounds.repeat(rng.integers(6, 16, len(sounds)), axis=0)[:frames], 4, axis=0)

    hertz, resonances = np.linspace(0, RATE / 2, 2 * _HOP + 1)[:, None, None], size * track[:, :3]
    envelope = ([1, 0.5, 0.25] / (1 + ((hertz - resonances) / (50 + resonances / 20)) ** 2)).sum(axis=2)
    melody = np.interp(np.linspace(0, 11, seconds * RATE), np.arange(12), pitch * rng.lognormal(0, 0.1, 12))
    buzz = np.diff(np.floor(melody.cumsum() / RATE), prepend=0) * np.sqrt(RATE / pitch)
    sources, window = np.stack([buzz, rng.standard_normal(len(buzz))]), torch.hann_window(4 * _HOP).double()
    spectra = torch.stft(torch.from_numpy(sources), len(window), _HOP, window=window, return_complex=True)
    shaped = (spectra * torch.from_numpy(track[:, 3:].T[:, None] * envelope)).sum(dim=0)
    return np.asarray(0.3 * torch.istft(shaped, len(window), _HOP, window=window).numpy(), np.float32)
