"""MoDA on tiny random models of the Qwen-VL family, beside transformers' own passes."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.clients.language.causal import Causal
from fedsim.clients.multimodal.families import position_shifts
from fedsim.clients.multimodal.feeding import Fed, lay_out, scores_at
from fedsim.clients.multimodal.moda import Gate, attached, load
from fedsim.clients.multimodal.questions import Picture, Question, question_encoder
from fedsim.models.pretrained.source import find_source

from support import federation_of, refusal_of
from tiny_language import assert_resumes, write_rows
from tiny_vision import QWENS, answering, in_transformers, picture_rows, plain_inputs, tiny_vlm

EACH = [name if name == "qwen3_vl" else pytest.param(name, marks=pytest.mark.slow) for name in QWENS]
CLOSE = {"rtol": 0, "atol": 1e-5}
"""The rotary angles are in float32, whatever the model's precision."""


def scenario(family="qwen3_vl", rows=None, **changes):
    model = {"path": tiny_vlm(family), "dropout": 0, "lora": {"rank": 2, "dropout": 0}, "max_tokens": 20}
    return answering({"name": "moda", "pictured": 0}, model, rows, **changes)


def laid_out(family, rows):
    encoder, (network, processor) = question_encoder(find_source(tiny_vlm(family), None), None, False), plain(family)
    asked = [Question(Picture(Path(row["image"]), ""), row["question"], row["answer"]) for row in rows]
    prompts = lay_out(Fed(network), encoder, examples := list(map(encoder.example, asked)))
    return Fed(network, prompts.table, beside=prompts.beside), prompts, examples, processor


def plain(family):
    return in_transformers(tiny_vlm(family))


def test_the_positions_of_a_grid_by_hand():
    # Six tokens take up three positions, so the image starts at 3 and the text after it keeps its place, 6.
    wanted = [[3, 3, 3], [3, 3, 4], [3, 3, 5], [3, 4, 3], [3, 4, 4], [3, 4, 5]]
    assert (position_shifts(2, 3) + torch.arange(6)[:, None]).tolist() == wanted


@pytest.mark.parametrize("family", EACH)
def test_a_padded_batch_of_unlike_images_equals_the_models_own_pass(family):
    model, prompts, examples, processor = laid_out(family, rows := picture_rows(2))
    lines, own = prompts.lines(examples), [plain_inputs(processor, row) for row in rows]
    theirs = torch.cat([model.network(**inputs).logits[0, -len(answer) :] for inputs, answer in own])
    assert [len(tokens) for tokens in prompts.visual] == [9, 9, 6, 6]
    torch.testing.assert_close(scores_at(model, lines.inputs, lines.is_answering), theirs, **CLOSE)


@pytest.mark.parametrize("family", EACH)
def test_generation_in_a_batch_equals_the_models_own(family):
    model, prompts, _, processor = laid_out(family, rows := picture_rows(2))
    options = {"max_new_tokens": 3, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for row, written in zip(rows, Causal(model).generate(prompts.ids, 3), strict=True):
        theirs = model.network.generate(**plain_inputs(processor, row | {"answer": ""})[0], **options)
        best = torch.cat(theirs.logits).log_softmax(dim=1).max(dim=1)
        assert written.ids == best.indices.tolist()
        assert written.log_probs == pytest.approx(best.values.tolist(), abs=1e-5)


@pytest.mark.parametrize("family", EACH)
def test_a_gate_of_one_half_is_the_model_with_its_projector_halved(family):
    """With W = 0 the mask is sigmoid(0) = 1 / 2. DeepStack has projectors of its own, which stay as they are."""
    (network, processor), row, gate = plain(family), picture_rows(1)[0], Gate(16, 2).double()
    torch.nn.init.zeros_(gate.to_mask.weight)
    inputs, _ = plain_inputs(processor, row)
    with attached(network, gate, inputs["input_ids"], [[4]]):
        gated = network(**inputs).logits
    assert not torch.allclose(gated, network(**inputs).logits)
    for tensor in [*network.model.visual.merger.modules()][-1].parameters():
        tensor.data /= 2
    torch.testing.assert_close(gated, network(**inputs).logits)


@pytest.mark.slow
@pytest.mark.parametrize("family", QWENS)
def test_one_client_is_plain_training_in_peft(family):
    sgd = {"train.optimizer": "sgd", "train.lr": 0.5}
    start = fedsim.run(scenario(family), "start", overrides=sgd | {"rounds": 1, "train.lr": 0})
    run, gated = fedsim.run(scenario(family), "run", overrides=sgd), load(start.path / "gated/global", torch.float64)
    adapter = {name: tensor.requires_grad_() for name, tensor in gated.model.named_parameters() if "lora_" in name}
    optimizer = torch.optim.SGD([*adapter.values(), *gated.gate.parameters()], 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        for row in picture_rows():
            inputs, answer = plain_inputs(gated.processor, row)
            asked = gated.processor.tokenizer([row["question"]]).input_ids
            with attached(gated.model, gated.gate, inputs["input_ids"], asked):
                (cross_entropy(gated.model(**inputs).logits[0, -len(answer) :], answer) / 6).backward()
        optimizer.step()
    theirs = {name.removeprefix("base_model.model.").removesuffix(".default.weight"): t for name, t in adapter.items()}
    torch.testing.assert_close(run.weights, theirs | dict(gated.gate.named_parameters("gate")), **CLOSE)


@pytest.mark.slow
def test_three_clients_resume_and_the_export_answers_as_the_run_does():
    given, rows = scenario(partition={"name": "iid", "clients": 3}), picture_rows(2)
    run = assert_resumes(given | {"model": given["model"] | {"checkpointing": True}})
    gated = load(run.path / "gated/global", torch.float64)
    answers = [gated.answer(Image.open(row["image"]), row["question"], 10) for row in rows]
    assert fedsim.predict(run, write_rows("asked.jsonl", rows))["prediction"].tolist() == answers


@pytest.mark.parametrize(("tiles", "tokens"), [(False, 24 * 24), (True, 30 * 30)])
def test_a_large_image_is_scaled_down_unless_tiles_are_asked_for(tiles, tokens):
    Image.new("RGB", (120, 120)).save("large.png")
    encoder = question_encoder(find_source(tiny_vlm("qwen3_vl"), None), None, tiles)
    assert encoder.image_inputs(Picture(Path("large.png"), ""))["input_ids"].numel() == tokens


def test_a_checkpoint_that_has_a_processor_for_video_loads():
    settings = Path(shutil.copytree(tiny_vlm("qwen3_vl"), "model"), "processor_config.json").resolve()
    video = {"video_processor": {"video_processor_type": "Qwen3VLVideoProcessor"}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | video))
    encoder = question_encoder(find_source(str(settings.parent), None), None, False)
    assert encoder.image_inputs(Picture(Path(picture_rows(1)[0]["image"]), ""))["input_ids"].numel() == 9


def test_an_image_that_the_processor_refuses_is_named():
    Image.new("RGB", (402, 2)).save("strip.png")
    federation = federation_of(scenario(rows=[{"image": "strip.png", "question": "say", "answer": "one"}]))
    with pytest.raises(fedsim.InputError, match=r"line 1.*strip.png: the model's processor refuses it .*aspect ratio"):
        federation.client.score(federation.initial_weights(), federation.partition.dataset.train)


def test_align_ti_refuses_the_family():
    assert "is a Qwen-VL" in refusal_of(answering("align-ti", {"teacher": tiny_vlm("qwen3_vl"), "blocks": [0]}))
