"""The audio watermark's figures: python benchmarks/audio_watermark.py PART...

speech    20 minutes from espeak-ng, with edits by sox. It needs both programs, and the extra `leiden`
fsdd      $FEDSIM_DATA/fsdd, with a client for each speaker
mimi      the same recordings through kyutai/mimi
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import fedsim
from fedsim.clients.multimodal.audio_watermark import Detection, load
from fedsim.clients.multimodal.audio_watermark.edits import with_noise
from fedsim.clients.multimodal.audio_watermark.sound import read_wav
from fedsim.clients.multimodal.audio_watermark.trials import LEVEL, NO_KEY, Bench

VOICES = ("en-us", "en-gb+f2", "en-gb-scotland+m3", "en-us+f4", "en-029+m7", "en-gb-x-rp+f3")
ARMS = {
    "raw tokens": {"strategy.groups": "tokens"},
    "clusters": {},
    "random groups": {"strategy.groups": "random"},
    "unmarked": {"strategy.delta": 0},
}
OTHER_MAPS = {
    "no noise": {"client.noise": None, "strategy.resolution": 1},
    "mild noise": {"client.noise": 30, "strategy.resolution": 1},
    "swept": {"strategy.min_count": [1, 5, 10], "strategy.resolution": [0.2, 0.5, 0.8, 1, 1.2]},
}


def speak(folder, seconds=1200):
    """A sentence a file, and a folder for each voice."""
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    sentences = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][A-Za-z ,-]{40,160}\.", prose))
    for number, sentence in enumerate(sentences):
        path = folder / VOICES[number % len(VOICES)] / f"{number}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["espeak-ng", "-v", path.parent.name, "-w", path, sentence], check=True)
        if (seconds := seconds - len(read_wav(path, 16_000)) / 16_000) <= 0:
            return folder
    raise SystemExit("Python's help has too few sentences.")


def sox_edits(samples, rate, rng):
    def sox(content, *effects, into="f32", source="f32"):
        given, wanted = (["-t", kind, "-r", str(rate), "-c", "1"] for kind in (source, into))
        command = ["sox", "-V1", "-R", *given, "-", *wanted, "-", *map(str, effects)]
        return subprocess.run(command, input=content, capture_output=True, check=True).stdout

    sound, half = samples.tobytes(), len(samples) // 2
    white = np.frombuffer(sox(sound, "synth", "whitenoise"), np.float32)
    edited = {
        "clean": sound,
        "lowpass": sox(sound, "lowpass", 3000),
        "noise": (samples + rng.permutation(white) * samples.std() / white.std() / 10).tobytes(),
        "crop": sox(sound, "trim", f"{rng.integers(half + 1)}s", f"{half}s"),
        "speed": sox(sound, "speed", 1.05),
        "mp3": sox(sox(sound, into="mp3"), source="mp3"),
    }
    return {name: np.frombuffer(content, np.float32) for name, content in edited.items()}


def measure(name, folder, settings):
    started = time.process_time()
    run = fedsim.run("papers/audio-watermark", folder / name, overrides=settings, report=False)
    figures = ", ".join(f"{key} {value:.4g}" for key, value in run.metrics.items())
    print(f"{name} ({time.process_time() - started:.0f} CPU seconds): {figures}", flush=True)
    return run


def fixed_keys(run, recordings, keys=100):
    """The guarantee is over keys. This is how the false alarms of one key, over many unmarked files, spread."""
    saved, rng = load(run.path), np.random.default_rng(0)
    trials = [saved.watermark(NO_KEY).trials(saved.encode(path)) for path in recordings]
    marks = (saved.watermark(rng.bytes(16)) for _ in range(keys))
    rates = [
        np.mean([Detection.of(mark.are_green(each).sum(), len(each), mark.gamma).p <= LEVEL for each in trials])
        for mark in marks
    ]
    print(f"  {keys} keys on {len(trials)} files: mean {np.mean(rates):.4f}, worst key {max(rates):.4f}", flush=True)


def speech(folder):
    source = speak(folder / "speech")
    settings = {"data.source": str(source), "strategy.algorithm": "leiden", "strategy.edits": f"{__file__}:sox_edits"}
    runs = {arm: measure(arm, folder, settings | changes) for arm, changes in (ARMS | OTHER_MAPS).items()}
    for arm in ("raw tokens", "clusters"):
        fixed_keys(runs[arm], sorted(source.rglob("*.wav"))[::2])


def by_speaker():
    source = Path(os.environ["FEDSIM_DATA"], "fsdd", "metadata.csv")
    return {"data.source": str(source), "client.column": "file", "partition": {"name": "site", "column": "speaker"}}


def fsdd(folder):
    settings = by_speaker() | {"strategy.codec.sample_rate": 8000}
    runs = [measure(f"fsdd, {arm}", folder, settings | changes) for arm, changes in ARMS.items()]
    for speaker in runs[0].clients["client"]:
        measure(f"{speaker} alone", folder, settings | {"strategy.only": speaker, "strategy.clips": 0})


def two_edits(samples, rate, rng):
    return {"clean": samples, "noise": with_noise(samples, 20, rng)}


def mimi(folder):
    """The recordings pass through Mimi once, and both marks are tried with that run's generator."""
    strategy = {"codec": {"name": "pretrained", "path": "kyutai/mimi"}, "resolution": 1, "clips": 0}
    saved = load(measure("mimi", folder, by_speaker() | {"strategy": strategy, "client.noise": None}).path)
    bench, mark = Bench(saved.codec, saved.generator, two_edits, frames=50, seed=0), saved.watermark(NO_KEY)
    for arm, clusters in {"raw tokens": np.indices(mark.clusters.shape)[1], "clusters": mark.clusters}.items():
        _, heard = bench.run(replace(mark, clusters=clusters), clips=10)
        print(arm, {edit: float(np.median([each.evidence for each in found])) for edit, found in heard.items()})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speech, fsdd, mimi)}
    if not sys.argv[1:] or set(sys.argv[1:]) - set(parts):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            parts[name](Path(scratch))
