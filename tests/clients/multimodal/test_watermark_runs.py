"""The audio watermark as a run, and its commands."""

import csv
import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import fedsim
from fedsim.clients.multimodal.audio_watermark import count_pairs, find_clusters, load, match_rate, read_key
from fedsim.clients.multimodal.audio_watermark.__main__ import main
from fedsim.clients.multimodal.audio_watermark.babble import RATE, speak
from fedsim.clients.multimodal.audio_watermark.sound import read_wav, wav_bytes

from reader import blocks, follow
from support import contents, needs_data, read_csv, refusal_of, write

PAPER = "papers/audio-watermark"
OWN_CODE = next(block.text for block in blocks("papers/audio-watermark") if block.file == "mine.py")
OWN = {"strategy.codec": "./mine.py:Levels", "strategy.generator": "./mine.py:hiss"}
SMALL = {
    "data": {"source": "recordings", "test": 0},
    "partition": {"name": "iid", "clients": 1},
    "client": {"noise": 20},
    "strategy": {"name": "audio-watermark", "codec": {"name": "mel", "tokens": 48}, "clips": 0, "keys": 20},
    "runtime": {"threads": 1, "workers": 1},
}


def record(folder, count=6, seconds=1):
    for number in range(count):
        voice = "abc"[number % 3]
        (path := Path(folder, voice, f"{number}.wav")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wav_bytes(speak(voice, str(number), seconds), RATE))
    return sorted(Path(folder).rglob("*.wav"))


@pytest.fixture
def recordings():
    write("mine.py", OWN_CODE)
    return record("recordings")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    record(folder / "recordings")
    return fedsim.run(SMALL, folder / "run", overrides={"data.source": str(folder / "recordings")})


def run(out=None, resume=False, **overrides):
    return fedsim.run(SMALL, out, resume=resume, overrides=overrides)


def clusters_of(finished):
    return [int(row["cluster"]) for row in read_csv(finished.path / "clusters.csv")]


def cli(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    printed = capsys.readouterr()
    assert caught.value.code == status, printed.err
    return printed.err if status else list(csv.DictReader(io.StringIO(printed.out)))


def test_one_client_is_the_plain_method(recordings):
    write("blurred.py", OWN_CODE + "class Blurred(Levels):\n    decode = lambda self, x: (x[0] / 130 - 1).repeat(8)")
    alone = run(**OWN | {"strategy.codec": "./blurred.py:Blurred", "client.noise": None})
    saved = load(alone.path, "./blurred.py:Blurred")
    clips = [saved.encode(path) for path in recordings]
    counts = count_pairs([(x[0], saved.codec.encode(saved.codec.decode(x))[0]) for x in clips], 256)
    clusters = find_clusters(counts)
    assert clusters_of(alone) == clusters.tolist() == saved.watermark(bytes(16)).clusters[0].tolist()
    assert alone.metrics["token_match"] == match_rate(counts) < alone.metrics["cluster_match"]
    assert alone.metrics["cluster_match"] == match_rate(counts, clusters)


def test_three_clients_give_the_same_file_as_one_also_after_a_resume(alone, recordings):
    stopped = run("out", partition={"clients": 3}, rounds=5)
    assert "has no clusters" in str(stopped.details["exhibits"]) and not Path("out/clusters.csv").exists()
    three = run("out", resume=True, partition={"clients": 3})
    assert Path("out/watermark.safetensors").read_bytes() == (alone.path / "watermark.safetensors").read_bytes()
    assert three.metrics["clusters"] < 48
    assert three.metrics["cluster_match"] == pytest.approx(alone.metrics["cluster_match"])


def test_counts_are_added_before_the_threshold_and_one_voice_gives_its_own_map(recordings):
    noisy, sites = OWN | {"client.noise": 10, "strategy.min_count": 8}, {"name": "site", "column": "folder"}
    pooled = clusters_of(run(**noisy))
    assert clusters_of(one_by_one := run(**noisy, partition=sites, clients_per_round=1)) == pooled
    assert one_by_one.rounds == 3
    only = clusters_of(run(**noisy | {"strategy.only": "b"}, partition=sites))
    assert only == clusters_of(run(**noisy | {"data.source": "recordings/b"})) != pooled


def test_the_arms_with_ones_own_codec_and_generator(recordings):
    changes = {"data.source": "recordings", "data.test": 0, "strategy": {"clips": 2, "frames": 60, "keys": 20}} | OWN
    compared = fedsim.compare(PAPER, "out", overrides=changes | {"compare": {"seeds": [0], "workers": 1}})
    runs = {row["arm"]: fedsim.load(compared.path / row["folder"]) for row in read_csv("out/compare.csv")}
    maps = {arm: clusters_of(each) for arm, each in runs.items()}
    assert maps["raw tokens"] == [*range(256)] and maps["unmarked"] == maps["clusters"] != maps["random groups"]
    assert sorted(maps["random groups"]) == sorted(maps["clusters"])
    assert {arm: each.metrics["detected_clean"] for arm, each in runs.items()} == {a: a != "unmarked" for a in runs}


def test_a_table_names_the_files_and_lists_are_swept(recordings):
    write("lists/clips.csv", "clip;who\n" + "".join(f"../{path};{path.parent.name}\n" for path in recordings))
    table = OWN | {"data.source": "lists/clips.csv", "client.noise": 10}
    assert "client.column: " in refusal_of(SMALL, **table) and "Choose from: clip, who" in refusal_of(SMALL, **table)
    table |= {"client.column": "clip", "data.validation": 0.34}
    swept = run(**table | {"strategy.resolution": [0.01, 8]})
    assert clusters_of(swept) == clusters_of(run(**table | {"strategy.resolution": 8}))
    with pytest.raises(fedsim.InputError, match="swept on validation rows"):
        run(**table | {"strategy.resolution": [1, 2], "data.validation": 0})


BROKEN = """
class Wide(Levels):
    vocabulary = 100
class Mute(Levels):
    decode = lambda self, tokens: tokens
class Bare:
    pass
def turned(mark, frames, rng):
    return np.zeros((frames, 1), int)
def listed(samples, rate, rng):
    return [samples]
"""


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("codec", "./broken.py:Wide", "Keep them from 0 to 99"),
        ("codec", "./broken.py:Mute", "it gave audio as int64"),
        ("codec", "./broken.py:Bare", "its `sample_rate` is empty"),
        ("codec", {"name": "pretrained", "path": "./nowhere"}, "there is no such folder"),
        ("generator", "./broken.py:turned", r"of shape \(16, 1\). Return whole numbers of shape \(1, frames\)"),
        ("edits", "./broken.py:listed", "Return a dict"),
        ("only", "z", "there is no client 'z'"),
    ],
)
def test_unfit_code_is_refused_before_the_run(key, value, message):
    record("recordings", 1), write("broken.py", OWN_CODE + BROKEN)
    changes = {"strategy.clips": 1, f"strategy.{key}": value}
    assert re.search(f"strategy.{key}.*{message}", refusal_of(SMALL, **changes))


def test_unfit_recordings_are_refused():
    (path,) = record("recordings", 1)
    with pytest.raises(fedsim.InputError, match="have 51 frames of 20 ms, too few to fit 48 tokens"):
        run()
    path.write_bytes(wav_bytes(np.zeros(RATE), RATE))
    with pytest.raises(fedsim.InputError, match="are silent"):
        run(**{"strategy.codec.tokens": 2})
    write("recordings/song.wav", "ID3 and so on")
    assert "song.wav: it is not a readable WAV file" in refusal_of(SMALL)


def test_a_marked_file_is_traced_to_its_key_and_the_run_folder_stays_as_it_was(alone, recordings, capsys):
    before, keys = contents(alone.path), ["--key", "a.key", "--key", "b.key"]
    write("a.key", "a" * 64), write("b.key", "b" * 64)
    cli(capsys, "generate", alone.path, "marked.wav", "--key", "b.key", "--seed", 0)
    marked, *others = cli(capsys, "detect", alone.path / "watermark.safetensors", "marked.wav", "recordings", *keys)
    assert marked["key"] == "b.key" and float(marked["p"]) < 1e-3
    assert len(others) == 6 and min(float(row["p"]) for row in others) > 1e-3
    assert "File exists" in cli(capsys, "generate", alone.path, "marked.wav", "--key", "a.key", status=2)
    assert "be shared with it" in cli(capsys, "new-key", alone.path / "my.key", status=2)
    assert "no such file" in cli(capsys, "detect", "recordings", "marked.wav", *keys, status=2)
    assert "it is not a watermark" in cli(capsys, "detect", "marked.wav", "marked.wav", *keys, status=2)
    assert contents(alone.path) == before


def test_the_small_codecs_nearest_tokens_are_those_that_it_encodes(alone):
    codec, samples = load(alone.path).codec, speak("a", "new", 1)
    assert np.array_equal([own.argmin(axis=1) for own in codec.distances(samples)], codec.encode(samples))


def test_a_marked_copy_of_a_recording_is_detected_and_the_recording_is_not(alone, capsys):
    (path,), key = record("new", 1, 6), ["--key", write("a.key", "a" * 64)]
    printed = cli(capsys, "mark", alone.path, path, "marked.wav", *key, "--tolerance", 20)
    marked, original = cli(capsys, "detect", alone.path, "marked.wav", path, *key)
    assert printed == [marked] and float(marked["p"]) < 1e-3 < float(original["p"])


def test_a_mark_that_is_too_weak_is_reported(alone, capsys):
    (path,), key = record("new", 1), str(write("a.key", "a" * 64))
    with pytest.raises(SystemExit):
        main(["mark", str(alone.path), str(path), "marked.wav", "--key", key, "--tolerance", "0"])
    assert "marked.wav: the mark is too weak" in capsys.readouterr().err


@pytest.mark.parametrize("tolerance", ["-1", "nan"])
def test_an_unfit_tolerance_is_refused(tolerance, capsys):
    refusal = cli(capsys, "mark", "run", "a.wav", "b.wav", "--key", "a.key", "--tolerance", tolerance, status=2)
    assert "Give a number from 0 up" in refusal


def test_a_saved_file_runs_no_code_unless_it_is_named_again(recordings):
    folder = run(**OWN).path
    with pytest.raises(fedsim.InputError, match="Name that again"):
        load(folder)
    assert load(folder, "./mine.py:Levels").encode(recordings[0]).shape == (1, 1000)
    write("broken.py", OWN_CODE + BROKEN)
    with pytest.raises(fedsim.InputError, match="1 streams of 256 tokens, and the codec 1 of 100"):
        load(folder, "./broken.py:Wide")


@pytest.mark.slow
def test_the_page_runs_as_written(capsys, with_reports):
    from transformers import GPT2Config, GPT2LMHeadModel

    record("recordings", 12, 4)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=612, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)).eval()
    model.generation_config.suppress_tokens = [*range(100)]
    Path("speech.wav").write_bytes(wav_bytes(speak("a", "new", 4), RATE))
    fewer = {"clips: 0": "clips: 1\n  frames: 10\n  keys: 10"}
    follow("papers/audio-watermark", stand_ins=fewer, names={"model": model, "prompt": torch.tensor([[0]])})
    assert [float(p) < 0.01 for p in capsys.readouterr().out.split()] == [True, True]
    key = read_key("my.key")
    assert not any(form in content for content in contents("voice").values() for form in (key, key.hex().encode()))

    saved = load((on_mimi := fedsim.load("mimi")).path)
    assert "understates the mark" in str(on_mimi.details["exhibits"]) and 0 < on_mimi.metrics["token_match"] < 1
    assert saved.watermark(bytes(16)).clusters.shape == (4, 2048)
    assert saved.encode("recordings/a/0.wav").shape == (32, 50)
    assert len(read_wav("speech-marked.wav")) == 4 * 24_000


@pytest.mark.slow
def test_real_sites_without_a_floor_give_what_a_simulation_does(alone, recordings):
    deployed = run(partition={"clients": 2}, runtime={"name": "deployment"}, privacy={"min_count": 1})
    assert clusters_of(deployed) == clusters_of(alone)


@pytest.mark.slow
@needs_data("fsdd")
def test_six_real_speakers():
    source = Path(os.environ["FEDSIM_DATA"], "fsdd", "metadata.csv")
    changes = {"data.source": str(source), "client.column": "file", "partition": {"name": "site", "column": "speaker"}}
    finished = fedsim.run(PAPER, overrides=changes | {"strategy.codec.sample_rate": 8000, "strategy.clips": 10})
    figures = finished.metrics
    assert len(finished.clients) == 6 and figures["cluster_match"] > figures["token_match"]
    assert figures["detected_clean"] >= 0.9 and max(figures["false_alarms"], figures["recorded_false_alarms"]) <= 0.02
