"""The audio watermark's results: python benchmarks/audio_watermark.py PART...

speech    20 minutes from espeak-ng, with edits by sox. It needs both programs, and the extra `leiden`
fsdd      $FEDSIM_DATA/fsdd, with a client for each speaker
mimi      the same speakers, marked by re-quantising them with kyutai/mimi

`mimi` tests the paper's claim. An utterance is one take of a speaker's ten digits. Takes 3 to 7 give the clusters, take
2 chooses their resolution by its evidence, and takes 0 and 1 are the test. Each is marked at the default tolerance with
a key for each of SEEDS. The measure is the evidence, -log10 p, as a mean over EDITS. The claim is shown if the 95%
interval of clusters less raw tokens, paired by speaker, is above 0 and at most 2% of keys flag unmarked speech. It is
refuted at this size if that interval is below 0, and else not settled.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd

import fedsim
from fedsim.clients.multimodal.audio_watermark import (
    Detection,
    Watermark,
    count_pairs,
    find_clusters,
    load,
    match_rate,
    requantize,
)
from fedsim.clients.multimodal.audio_watermark.codecs import Checked, PretrainedCodec
from fedsim.clients.multimodal.audio_watermark.edits import usual_edits
from fedsim.clients.multimodal.audio_watermark.mel import MelCodec
from fedsim.clients.multimodal.audio_watermark.sound import read_wav
from fedsim.clients.multimodal.audio_watermark.trials import LEVEL, NO_KEY, false_alarms
from fedsim.comparison.intervals import mean_and_margin
from fedsim.toolkit.randomness import stream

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
MARKED_STREAMS, RESOLUTIONS = 4, (1, 8, 64)
EDITS = ("clean", "noise", "crop", "speed")
TUNING_SEED, SEEDS = 100, (1, 2, 3)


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
    metrics = ", ".join(f"{key} {value:.4g}" for key, value in run.metrics.items())
    print(f"{name} ({time.process_time() - started:.0f} CPU seconds): {metrics}", flush=True)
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


def utterances(takes, rate):
    """By speaker and take: the ten digits, one after another."""
    table = pd.read_csv(source := by_speaker()["data.source"]).sort_values("digit")
    return {
        name: np.concatenate([read_wav(Path(source).parent / file, rate) for file in rows["file"]])
        for name, rows in table[table["take"].isin(takes)].groupby(["speaker", "take"])
    }


def mark_of(clusters, seed, name):
    """Every arm has the same key for an utterance. It has no context, as in the authors' commands."""
    return Watermark(clusters, stream(seed, f"key {name}").bytes(16), context=0)


def heard_after(edits, codec, samples, name):
    edited = usual_edits(samples, codec.sample_rate, stream(0, f"edits {name}"))
    return {edit: codec.encode(edited[edit].astype(np.float32)) for edit in edits}


def mel_error(samples, original, rate):
    """The mean absolute difference of log-mel bands, in dB."""
    first, second = (MelCodec(sample_rate=rate).frames(each[: len(original)]).double() for each in (samples, original))
    return float((first - second).abs().mean()) / 64 * 20 / np.log(10)  # a band has 64 steps a neper


def tuned_clusters(codec):
    trips = []
    for samples in utterances(range(3, 8), codec.sample_rate).values():
        trips.append((tokens := codec.encode(samples), codec.encode(codec.decode(tokens))))
    counts = [count_pairs([(a[row], b[row]) for a, b in trips], codec.vocabulary) for row in range(MARKED_STREAMS)]
    maps = {resolution: np.stack([find_clusters(own, 1, resolution) for own in counts]) for resolution in RESOLUTIONS}
    evidence = {resolution: [] for resolution in maps}
    for name, samples in utterances([2], codec.sample_rate).items():
        distances = list(codec.distances(samples))
        for resolution, clusters in maps.items():
            mark = mark_of(clusters, TUNING_SEED, name)
            evidence[resolution].append(mark.detect(codec.encode(codec.decode(requantize(mark, distances)))).evidence)
    means = pd.DataFrame(evidence).mean()
    print("Evidence on validation utterances, by resolution:", means.round(2).to_dict(), flush=True)
    return maps[means.idxmax()]


def mimi(folder):
    codec = Checked(PretrainedCodec("kyutai/mimi", streams=32))
    clusters, rate, rows, unmarked = tuned_clusters(codec), codec.sample_rate, [], []
    maps = {"raw tokens": np.indices(clusters.shape)[1], "clusters": clusters}
    maps["random groups"] = stream(0, "groups").permuted(clusters, axis=1)
    for name, samples in utterances([0, 1], rate).items():
        distances = list(codec.distances(samples))
        tokens = np.stack([own.argmin(axis=1) for own in distances])
        played = codec.decode(tokens)
        heard = heard_after(EDITS, codec, played, name)
        unmarked.append((tokens, heard["clean"]))
        for seed, arm in product(SEEDS, [*maps, "unmarked"]):
            mark, sound, found = mark_of(maps.get(arm, clusters), seed, name), played, heard
            if arm != "unmarked":
                sound = codec.decode(requantize(mark, distances))
                found = heard_after(EDITS, codec, sound, name)
            evidence = {edit: mark.detect(each).evidence for edit, each in found.items()}
            metrics = {"mean": np.mean(list(evidence.values())), "mel error": mel_error(sound, samples, rate)}
            rows.append({"arm": arm, "speaker": name[0]} | evidence | metrics)
    table = pd.DataFrame(rows).set_index(["arm", "speaker"])
    print("Mean evidence", table.groupby("arm").mean().round(2), sep="\n")
    print("Share detected", (table[list(EDITS)] >= -np.log10(LEVEL)).groupby("arm").mean().round(2), sep="\n")
    speakers = table.groupby(["arm", "speaker"]).mean()
    for first, second in (("clusters", "raw tokens"), ("clusters", "random groups"), ("clusters", "unmarked")):
        mean, margin = mean_and_margin((speakers.loc[first] - speakers.loc[second]).T)
        ends = pd.DataFrame([mean, mean - margin, mean + margin], ["mean", "low", "high"], table.columns)
        print(f"{first} less {second}", ends.round(2), sep="\n")
    for arm, own in maps.items():
        counts = (count_pairs([(a[row], b[row]) for a, b in unmarked], codec.vocabulary) for row in range(len(own)))
        match, mark = np.mean(list(map(match_rate, counts, own))), mark_of(own, 0, "")
        alarms = [false_alarms(mark, clips, 2000, stream(0, "false alarms")) for clips in zip(*unmarked, strict=True)]
        print(f"{arm}: {own.max(axis=1) + 1} groups, match {match:.3f}, false alarms as recorded and decoded {alarms}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speech, fsdd, mimi)}
    if not sys.argv[1:] or set(sys.argv[1:]) - set(parts):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:]:
            parts[name](Path(scratch))
