"""Measuring a watermark with throwaway keys, which follow from the seed and are no secret."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.stats import binom

from fedsim import SettingError
from fedsim.clients.multimodal.audio_watermark.codecs import Checked, as_samples
from fedsim.clients.multimodal.audio_watermark.mark import Detection, Tokens, Watermark
from fedsim.toolkit.options import blaming, brief
from fedsim.toolkit.randomness import keyed_globals, stream

LEVEL = 0.01
"""A clip counts as detected at this p."""
NO_KEY = bytes(16)
"""A placeholder, in a mark whose key each trial replaces."""
_GENERATOR, _EDITS = "strategy.generator", "strategy.edits"


def false_alarms(mark: Watermark, clips: Sequence[Tokens], keys: int, rng: np.random.Generator) -> float:
    """The share of fresh keys that flag an unmarked clip. Each key is tried on one clip, in turn."""
    trials = [mark.trials(clip) for clip in clips]
    colours = (replace(mark, key=rng.bytes(16)).are_green(trials[number % len(trials)]) for number in range(keys))
    green, scored = np.array([(each.sum(), len(each)) for each in colours]).T
    return float(np.mean(binom.sf(green - 1, scored, mark.gamma) <= LEVEL))


@dataclass(frozen=True)
class Bench:
    """Generates clips, edits them and encodes them again. Every arm has the same keys and draws."""

    codec: Checked
    generator: Callable[[Watermark, int, np.random.Generator], Any]
    edits: Callable[..., Any]
    frames: int
    seed: int

    def generate(self, mark: Watermark, clip: int) -> Tokens:
        with blaming(_GENERATOR, "generating"), keyed_globals(self.seed, "generate", round=clip):
            made = self.generator(mark, self.frames, stream(self.seed, "generate", round=clip))
            return self.codec.as_tokens(made, _GENERATOR)

    def edit(self, samples: Any, clip: int) -> dict[str, Any]:
        with blaming(_EDITS, "editing"):
            edited = self.edits(samples, self.codec.sample_rate, stream(self.seed, "edit", round=clip))
        if not isinstance(edited, Mapping) or not edited or not all(isinstance(name, str) for name in edited):
            raise SettingError(_EDITS, f"it gave {brief(edited)}. Return a dict of samples, by the name of each edit.")
        return {name: as_samples(each, _EDITS) for name, each in edited.items()}

    def run(self, mark: Watermark, clips: int) -> tuple[list[Detection], dict[str, list[Detection]]]:
        """What the detector finds in the generated tokens themselves, and in their audio after each edit."""
        generated, heard = [], defaultdict(list)
        for clip in range(clips):
            own = replace(mark, key=stream(self.seed, "trial key", round=clip).bytes(16))
            generated.append(own.detect(tokens := self.generate(own, clip)))
            for name, samples in self.edit(self.codec.decode(tokens), clip).items():
                heard[name].append(own.detect(self.codec.encode(samples)))
        return generated, heard

    def false_alarms(self, mark: Watermark, keys: int) -> float:
        """The share of random keys that flag one unmarked generated clip."""
        heard = self.codec.encode(self.codec.decode(self.generate(replace(mark, delta=0.0), 0)))
        return false_alarms(mark, [heard], keys, stream(self.seed, "false alarms"))
