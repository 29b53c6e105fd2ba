"""The audio watermark's mathematics, its logits processor and its files."""

import hashlib
import math
import os
import struct
import wave
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import wavfile
from scipy.stats import binom

import fedsim
from fedsim.clients.multimodal.audio_watermark import (
    Detection,
    Watermark,
    attribute,
    count_pairs,
    create_key,
    find_clusters,
    match_rate,
    read_key,
)
from fedsim.clients.multimodal.audio_watermark.babble import speak
from fedsim.clients.multimodal.audio_watermark.bigram import Bigram
from fedsim.clients.multimodal.audio_watermark.clusters import counts_from_json, sweep
from fedsim.clients.multimodal.audio_watermark.codecs import Checked, PretrainedCodec
from fedsim.clients.multimodal.audio_watermark.edits import usual_edits
from fedsim.clients.multimodal.audio_watermark.mel import MelCodec
from fedsim.clients.multimodal.audio_watermark.processor import WatermarkProcessor
from fedsim.clients.multimodal.audio_watermark.sound import read_wav, wav_bytes
from fedsim.clients.multimodal.audio_watermark.trials import false_alarms
from fedsim.common.randomness import keyed_globals

KEY = bytes(range(16))
EIGHTS = np.arange(512) // 8
seeds = st.integers(0, 2**32)


def is_green(*trial):
    digest = hashlib.blake2b(struct.pack(f"<{len(trial)}I", *trial), key=KEY, digest_size=8).digest()
    return int.from_bytes(digest, "little") / 2**64 < 0.25


def uniform(mark, frames, rng):
    tokens = []
    for _ in range(frames):
        totals = np.exp(mark.bias(tokens[-mark.context :])).cumsum()
        tokens.append(totals.searchsorted(rng.random() * totals[-1]))
    return np.array(tokens)


def through_channel(tokens, rng):
    """A token stays (0.40), moves to another of its eight (0.45), or is drawn afresh (0.15)."""
    sibling = tokens // 8 * 8 + (tokens + rng.integers(1, 8, len(tokens))) % 8
    fate = rng.choice(3, len(tokens), p=[0.4, 0.45, 0.15])
    return np.choose(fate, [tokens, sibling, rng.integers(512, size=len(tokens))])


@pytest.mark.parametrize("context", [0, 1, 2])
def test_the_identity_map_is_the_green_list_on_raw_tokens(context):
    mark = Watermark(np.tile(np.arange(20), (2, 1)), KEY, context=context)
    tokens = np.random.default_rng(0).integers(20, size=(3, 60)).tolist()
    last = tokens[1][60 - context :]
    assert mark.bias(tokens[1], 1).tolist() == [2 * is_green(1, *last, token) for token in range(20)]
    assert not mark.bias(tokens[2], 2).any()
    trials = {(row, *tokens[row][at : at + context + 1]) for row in (0, 1) for at in range(60 - context)}
    found = mark.detect(tokens)
    assert (found.green, found.scored) == (sum(is_green(*trial) for trial in trials), len(trials))


def test_no_bias_gives_the_unmarked_sample():
    generator = Bigram([count_pairs([([0, 0, 0, 1, 2], [0, 0, 1, 2, 0])], 3)])
    # The successors' shares are (3, 1, 1) / 5, and each row gets them as one more count.
    rows = np.array([[2.6, 1.2, 0.2], [0.6, 0.2, 1.2], [1.6, 0.2, 0.2]]) / [[4], [2], [2]]
    chances, expected = np.array([0.6, 0.2, 0.2]), []
    for draw in np.random.default_rng(1).random(50):
        expected.append(int((chances.cumsum() < draw).sum()))
        chances = rows[expected[-1]]
    mark = Watermark([0, 1, 2], KEY, gamma=0.5)
    assert generator(replace(mark, delta=0), 50, np.random.default_rng(1)).tolist() == [expected]
    assert generator(mark, 50, np.random.default_rng(1)).tolist() != [expected]
    assert generator.entropy() == pytest.approx(-(rows * np.log2(rows)).sum(axis=1) @ [0.6, 0.2, 0.2])


@settings(max_examples=20)
@given(seeds, st.integers(0, 2))
def test_a_swap_within_a_cluster_changes_nothing_and_clusters_match_at_least_as_often(seed, context):
    rng = np.random.default_rng(seed)
    clusters, tokens = rng.integers(6, size=30), rng.integers(30, size=40)
    swapped = [rng.choice(np.flatnonzero(clusters == clusters[token])) for token in tokens]
    mark = Watermark(clusters, rng.bytes(16), context=context)
    assert mark.detect(swapped) == mark.detect(tokens)
    counts = count_pairs([(tokens, swapped)], 30)
    assert 1 == match_rate(counts, clusters) >= match_rate(counts, rng.integers(6, size=30)) >= match_rate(counts)
    assert match_rate(counts) == np.mean(tokens == swapped)


def test_a_green_mass_of_a_quarter_becomes_0_711():
    bias = Watermark(EIGHTS, KEY).bias([3])
    green = bias > 0
    chances = np.where(green, 0.25 / green.sum(), 0.75 / (~green).sum())
    biased = torch.tensor(np.log(chances) + bias).softmax(dim=0)
    assert biased[green].sum().item() == pytest.approx(0.25 * math.e**2 / (0.25 * math.e**2 + 0.75))
    assert round(biased[green].sum().item(), 3) == 0.711


@settings(max_examples=30)
@given(st.integers(1, 300), st.floats(0, 1), st.floats(0.1, 0.9))
def test_p_is_the_binomial_tail(scored, share, gamma):
    green = round(share * scored)
    assert Detection.of(green, scored, gamma).p == pytest.approx(binom.sf(green - 1, scored, gamma), 1e-9, 1e-290)


def test_the_ends_of_the_test():
    assert Watermark(EIGHTS, KEY).detect([5]) == Watermark(EIGHTS, KEY).detect([]) == Detection(0, 0, 0, 0)
    assert Detection(0, 0, 0, 0).p == 1
    assert Detection.of(5000, 5000, 0.1).evidence == pytest.approx(5000)
    assert Detection.of(21, 48, 0.25).z == 3  # (21 - 12) / sqrt(48 * 3 / 16)


@pytest.mark.parametrize("context", [0, 1])
def test_at_most_2_percent_of_2000_keys_flag_a_clip_that_repeats_its_clusters(context):
    rng = np.random.default_rng(0)
    clip = rng.integers(512, size=100).repeat(4)
    assert 0 < false_alarms(Watermark(EIGHTS, KEY, context=context), [clip], 2000, rng) <= 0.02


def test_the_true_clusters_outlast_the_synthetic_channel():
    def evidence(clusters, keys=3):
        rng = np.random.default_rng(0)
        marks = (Watermark(clusters, rng.bytes(16)) for _ in range(keys))
        return np.median([mark.detect(through_channel(uniform(mark, 400, rng), rng)).evidence for mark in marks])

    # E[z] = sqrt(399) * 0.46 / 0.433 * r^2, which is 3.4 at r = 0.40 and 15.4 at r = 0.85.
    assert 1 < evidence(np.arange(512)) < 6 and 1 < evidence(np.random.default_rng(0).permutation(EIGHTS)) < 7
    assert 28 < evidence(EIGHTS) < 45


def test_attribution_names_the_key_and_pays_for_each_that_it_tried():
    marks = {name: Watermark(EIGHTS, name.encode() * 16) for name in "abc"}
    tokens = uniform(marks["b"], 60, np.random.default_rng(0))
    name, found = attribute(marks, tokens)
    assert name == "b" and found.p == pytest.approx(3 * marks["b"].detect(tokens).p, 1e-9, 0) and found.p < 1e-6
    assert attribute(marks, [1])[1].p == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Watermark(EIGHTS, b"secret"), "16 to 64 random bytes"),
        (lambda: Watermark([0.5, 1], KEY), "a whole number for each token"),
        (lambda: Watermark(EIGHTS, KEY, gamma=1), "between 0 and 1"),
        (lambda: Watermark(EIGHTS, KEY).detect([3, -1]), "from 0 to 511"),
        (lambda: Watermark(EIGHTS, KEY).detect(np.zeros((1, 1, 5), int)), "a row for each stream"),
        (lambda: Watermark(EIGHTS, KEY).bias([512]), "from 0 to 511"),
        (lambda: WatermarkProcessor(Watermark([EIGHTS] * 2, KEY)), "has 2 streams"),
        (lambda: WatermarkProcessor(Watermark(EIGHTS, KEY), [0, 100]), "at least 512 apart"),
        (lambda: WatermarkProcessor(Watermark(EIGHTS, KEY))(torch.ones(1, 1).long(), torch.ones(1, 9)), "too few"),
        (lambda: counts_from_json([[[0], [1], [-1]]], 2), "whole numbers"),
        (lambda: counts_from_json([[[0], [2], [1]]], 2), "index"),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_pairs_are_cut_to_the_shorter_and_rare_ones_are_left_out():
    counts = count_pairs([([0, 0, 1, 1, 2, 3], [1, 1, 0, 0, 3]), ([4], [4, 0])], 5)
    assert dict(counts.todok()) == {(0, 1): 2, (1, 0): 2, (2, 3): 1, (4, 4): 1}
    assert [find_clusters(counts, least, 0.5).tolist() for least in (1, 2, 3)] == [
        [0, 0, 1, 1, 2],
        [0, 0, 1, 2, 3],
        [0, 1, 2, 3, 4],
    ]


@pytest.mark.parametrize("algorithm", ["louvain", "leiden"])
def test_the_channels_clusters_are_found_from_its_counts(algorithm):
    if algorithm == "leiden":
        pytest.importorskip("leidenalg")
    rng = np.random.default_rng(0)
    tokens = rng.integers(512, size=8000)
    counts = count_pairs([(tokens, through_channel(tokens, rng))], 512)
    assert find_clusters(counts, 1, 4, algorithm).tolist() == EIGHTS.tolist()


def test_a_sweep_takes_the_best_match_among_the_maps_that_are_fine_enough():
    tokens = np.arange(80)
    counts = count_pairs([(tokens, tokens ^ 1)] * 5 + [(tokens, np.roll(tokens, 1))], 80)
    coarse, pairs, single = (sweep(counts, counts, [least], [0.2], "louvain") for least in (1, 5, 10))
    assert coarse.count < 32 and coarse.held_out_match > pairs.held_out_match > single.held_out_match == 0
    best = sweep(counts, counts, [1, 5, 10], [0.2], "louvain")
    assert (best.min_count, best.count, best.held_out_match) == (5, 40, pytest.approx(11 / 12))


def test_the_processor_marks_each_stream_of_one_sequence_and_no_other_token():
    mark = Watermark([np.arange(20) // 2, np.arange(20)], KEY)
    ids = torch.tensor([[1, 10 + 7, 40 + 3, 2], [1, 2, 3, 10 + 4]])
    scores = WatermarkProcessor(mark, offsets=[10, 40])(ids, torch.ones(2, 64, dtype=torch.bfloat16))
    expected = np.ones((2, 64))
    expected[0, 10:30] += mark.bias([7], 0)
    expected[0, 40:60] += mark.bias([3], 1)
    expected[1, 10:30] += mark.bias([4], 0)
    assert scores.dtype == torch.bfloat16 and scores.tolist() == expected.tolist()


def test_generate_applies_the_mark_before_top_k():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=522, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=None)
    model, mark = GPT2LMHeadModel(config).eval(), Watermark(np.arange(512), KEY)
    options = {"do_sample": True, "top_k": 20, "max_new_tokens": 30, "suppress_tokens": [*range(10)]}
    marked, plain = (
        mark.detect(model.generate(torch.tensor([[0]]), logits_processor=each, **options)[0, 1:] - 10)
        for each in ([WatermarkProcessor(mark, offsets=[10])], [])
    )
    assert marked.green == marked.scored > 20 and plain.p > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_musicgen_is_marked_through_its_delays_and_its_guidance(guidance):
    import transformers as hub

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "ffn_dim": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hub.MusicgenConfig(
        text_encoder=hub.T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1),
        audio_encoder=hub.EncodecConfig(**TINY_CODECS["Encodec"]),
        decoder=hub.MusicgenDecoderConfig(vocab_size=64, num_codebooks=2, pad_token_id=64, bos_token_id=64, **sizes),
    )
    model, mark, codes = hub.MusicgenForConditionalGeneration(config).eval(), Watermark([np.arange(64)] * 2, KEY), []
    decode = model.audio_encoder.decode
    model.audio_encoder.decode = lambda made, **others: codes.append(made[0]) or decode(made, **others)
    options = {"do_sample": True, "max_new_tokens": 50, "guidance_scale": guidance, "decoder_start_token_id": 64}
    prompts = torch.tensor([[1, 2], [3, 4]])
    model.generate(
        prompts, attention_mask=prompts > 0, logits_processor=[WatermarkProcessor(mark, codebooks=2)], **options
    )
    assert [mark.detect(clip).evidence > 12 for clip in codes[0]] == [True, True]


_SMALL = {"hidden_size": 16, "num_filters": 2, "codebook_size": 64}
TINY_CODECS = {
    "Encodec": _SMALL | {"target_bandwidths": [1.5, 3.0], "num_lstm_layers": 1},
    "Mimi": _SMALL
    | {"num_hidden_layers": 1, "intermediate_size": 8, "upsample_groups": 16, "num_quantizers": 4}
    | {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8},
    "Dac": {"encoder_hidden_size": 2, "decoder_hidden_size": 16, "n_codebooks": 4, "codebook_size": 64},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_CODECS)
def test_the_codecs_of_transformers_encode_and_decode(kind):
    import transformers

    config = getattr(transformers, f"{kind}Config")(**TINY_CODECS[kind])
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder := str(Path("codec").resolve()))
    codec = Checked(PretrainedCodec(folder, streams=3))
    tokens = codec.encode(np.sin(np.arange(codec.sample_rate, dtype=np.float32)))
    assert tokens.shape == (3, math.ceil(config.frame_rate)) and codec.vocabulary == 64
    assert len(codec.decode(tokens)) == pytest.approx(codec.sample_rate, rel=0.05)
    assert codec.encode(np.zeros(5, np.float32)).shape == (3, 1)
    with pytest.raises(fedsim.InputError, match=r"strategy.codec.streams: it is 60, but"):
        PretrainedCodec(folder, streams=60)


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_CODECS)
def test_the_nearest_tokens_by_our_distances_are_those_that_transformers_encodes(kind):
    import transformers

    with keyed_globals(0, "codec"):
        network = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**TINY_CODECS[kind]))
        for name, tensor in network.state_dict().items():
            if name.endswith(("codebook.embed", "codebook.embed_sum")):  # they start as zeros
                tensor.normal_(std=0.05)
            elif tensor.ndim == 3:
                torch.nn.init.kaiming_normal_(tensor)
    network.save_pretrained(folder := str(Path("codec").resolve()))
    codec = Checked(PretrainedCodec(folder, streams=3))
    samples = np.random.default_rng(0).uniform(-1, 1, codec.sample_rate).astype(np.float32)
    tokens = codec.encode(samples)
    assert all(len(set(row)) > 1 for row in tokens.tolist())
    assert np.array_equal([own.argmin(axis=1) for own in codec.distances(samples)], tokens)


def test_a_step_of_the_small_codec_is_one_of_k_means_and_its_decoding_keeps_the_tokens():
    from sklearn.cluster import KMeans

    samples, codec = speak("a", "b", 2), MelCodec(tokens=6)
    frames = codec.frames(samples)
    codec = codec.with_codebook({"centroids": (start := frames[5::17].double())})
    codec.add_to(sums := codec.blank_sums(is_last=True), frames, samples)
    codec = codec.with_codebook(codec.next_codebook(sums, None))
    theirs = KMeans(6, init=start.numpy(), n_init=1, max_iter=1).fit(frames.double().numpy()).cluster_centers_
    np.testing.assert_allclose(codec.codebook["centroids"], theirs, atol=0.5 + 1e-9)
    tokens = codec.encode(samples)
    assert tokens.shape == (1, 101) and np.mean(codec.encode(codec.decode(tokens)) == tokens) > 0.8


def test_the_edits_have_the_stated_strength():
    tone = np.sin(2 * np.pi * 3000 * np.arange(21_000) / 16_000).astype(np.float32)
    edited = usual_edits(tone, 16_000, np.random.default_rng(0))
    assert edited["lowpass"].var() / tone.var() == pytest.approx(0.5, abs=0.01)
    assert (edited["noise"] - tone).var() / tone.var() == pytest.approx(0.01, rel=0.05)
    assert (len(edited["crop"]), len(edited["speed"])) == (10_500, 20_000)


TONE = 0.5 * np.sin(2 * np.pi * 200 * np.arange(800) / 8000)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_pcm_of_any_width_reads_alike_and_channels_are_averaged(width):
    levels = np.round(np.stack([1.5 * TONE, 0.5 * TONE], axis=1) * 2 ** (8 * width - 1)) + 128 * (width == 1)
    with wave.open("a.wav", "wb") as file:
        file.setparams((2, width, 8000, 0, "NONE", ""))
        file.writeframes(b"".join(int(level).to_bytes(width, "little", signed=width > 1) for level in levels.flat))
    np.testing.assert_allclose(read_wav("a.wav"), TONE, atol=2.0 ** -min(8 * width - 1, 20))


def test_floats_are_read_and_resampled():
    wavfile.write("a.wav", 8000, TONE)
    doubled = 0.5 * np.sin(2 * np.pi * 200 * np.arange(1600) / 16_000)
    np.testing.assert_allclose(read_wav("a.wav", 16_000)[50:-50], doubled[50:-50], atol=1e-3)


@pytest.mark.parametrize(
    ("rate", "samples", "message"),
    [
        (8000, np.zeros(0), "holds no samples"),
        (8000, np.array([0, np.nan]), "NaN"),
        (8000, TONE * 32768, "far outside -1 to 1"),
        (10, TONE, "its sample rate is 10 Hz"),
        (1000, np.zeros(601_000, np.uint8), "lasts 601 s, and the limit is 600"),
    ],
)
def test_unfit_audio_is_refused(rate, samples, message):
    wavfile.write("a.wav", rate, samples)
    with pytest.raises(fedsim.InputError, match=f"a.wav: .*{message}"):
        read_wav("a.wav")


@settings(max_examples=60)
@given(st.integers(0, 43), st.integers(0, 255), st.sampled_from([0, 20, 44, 100, None]))
def test_a_damaged_file_is_read_or_refused(place, byte, length):
    content = bytearray(wav_bytes(TONE, 8000))
    content[place] = byte
    Path("a.wav").write_bytes(content[:length])
    try:
        assert np.isfinite(read_wav("a.wav")).all()
    except fedsim.InputError as error:
        assert str(error).startswith("a.wav: ")


def test_a_key_is_private_never_replaced_and_never_shown():
    key = create_key("my.key")
    assert read_key("my.key") == key != create_key("other.key") and len(key) == 32
    assert os.name == "nt" or Path("my.key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(fedsim.InputError, match="it exists"):
        create_key("my.key")
    Path("mailed.key").write_bytes(b"\xef\xbb\xbf " + key.hex().upper().encode() + b"\r\n")
    assert read_key("mailed.key") == read_key("my.key") == key
    assert repr(key) not in repr(Watermark(EIGHTS, key))
    Path("cut.key").write_text(key.hex()[:20])
    for path in ("cut.key", key.hex()):
        with pytest.raises(fedsim.InputError) as caught:
            read_key(path)
        assert key.hex()[:20] not in str(caught.value)
