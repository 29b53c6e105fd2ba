import shutil
from base64 import b64encode
from pathlib import Path

import pandas as pd
import pytest
import torch

import fedsim
from fedsim.clients.multimodal import feeding
from fedsim.clients.multimodal.feeding import Fed, Lines, lay_out, row_means, scores_at
from fedsim.clients.multimodal.questions import Picture, Question, other_questions, question_encoder
from fedsim.data.written import Written
from fedsim.models.pretrained.source import find_source

from support import federation_of, refusal_of
from tiny_models import tiny_model
from tiny_vision import answering, in_transformers, picture_rows, plain_inputs, tiny_vlm


def encoder_of(path, max_tokens=None, tiles=False):
    return question_encoder(find_source(path, None), max_tokens, tiles)


def scenario(rows=None, **changes):
    return answering("moda", {"path": tiny_vlm()}, rows, **changes)


def questions_of(scenario):
    federation = federation_of(scenario)
    return federation.client.read(federation.partition.dataset.train.cells)


@pytest.mark.parametrize(("family", "tiles"), [("llava", False), ("idefics3", True), ("smolvlm", False)])
def test_a_padded_batch_from_kept_features_equals_the_models_own_pass(family, tiles):
    rows, encoder = picture_rows(2), encoder_of(tiny_vlm(family), tiles=tiles)
    network, processor = in_transformers(tiny_vlm(family), tiles)
    asked = [Question(Picture(Path(row["image"]), ""), row["question"], row["answer"]) for row in rows]
    prompts = lay_out(Fed(network), encoder, examples := list(map(encoder.example, asked)))
    lines = prompts.lines(examples)
    plain = [plain_inputs(processor, row) for row in rows]
    theirs = torch.cat([network(**inputs).logits[0, -len(answer) :] for inputs, answer in plain])
    torch.testing.assert_close(scores_at(Fed(network, prompts.table), lines.inputs, lines.is_answering), theirs)
    assert lines.targets.tolist() == [token for _, answer in plain for token in answer.tolist()]
    assert encoder.decode(lines.ids[1][lines.is_question[1]]) == "say two again"
    # A square is four tiles and the whole, and half a square is two and the whole.
    assert [len(tokens) for tokens in prompts.visual] == ([20, 20, 12, 12] if tiles else [4] * 4)


def test_the_tower_sees_an_image_once_while_there_is_room(monkeypatch):
    network, encoder, passes = in_transformers(tiny_vlm())[0], encoder_of(tiny_vlm()), []
    network.model.vision_tower.register_forward_hook(lambda *_: passes.append(1))
    examples = [encoder.example(Question(Picture(Path(row["image"]), ""), "say")) for row in picture_rows(2)]
    for room, wanted in ((10**6, 2), (1, 4)):
        monkeypatch.setattr(feeding, "_memory", feeding._Memory())
        monkeypatch.setattr(feeding, "_KEPT_BYTES", room)
        passes.clear()
        lay_out(Fed(network), encoder, examples * 2)
        assert len(passes) == wanted


def test_lines_and_their_means_by_hand():
    lines = Lines.of([[-1, 5, 6], [7]], [[8, 9], [4]], [range(1, 3), range(1)])
    assert lines.ids.tolist() == [[-1, 5, 6, 8], [7, 0, 0, 0]]
    assert lines.is_answering.int().tolist() == [[0, 0, 1, 1], [1, 0, 0, 0]]
    assert lines.targets.tolist() == [8, 9, 4]
    # (1 * 2 + 3 * 6) / 4, and a row with no weight
    assert row_means(torch.tensor([2.0, 6, 7]), lines.is_answering, torch.tensor([1, 3, 0])).tolist() == [5, 0]


def test_text_without_a_template_is_joined_and_a_long_row_is_cut():
    encoder = encoder_of(tiny_model("gpt2"), 8)
    assert encoder.example(Question(None, "red green", "blue"))[1:] == ([], [4, 5], [], [6, 3], False)
    cut = encoder.example(Question(None, "red green blue cat dog fish", "one two three yes no"))
    assert (encoder.decode(cut.question + cut.answer), cut.is_cut) == ("red green dog fish one two three yes", True)


def test_another_question_is_about_the_same_image_if_one_is():
    first, second = Picture(b"1", ""), Picture(b"2", "")
    asked = [Question(first, "a"), Question(second, "b"), Question(first, "c")]
    assert other_questions(asked) == ["c", "c", "a"]
    assert other_questions([Question(first, "a"), Question(second, "a")]) == [None, None]


def test_an_image_is_a_path_a_uri_or_a_cell_of_parquet():
    rows = picture_rows(2)
    contents = [Path(row["image"]).read_bytes() for row in rows]
    wanted = [question.picture.digest for question in questions_of(scenario(rows))]
    as_uris = [f"data:image/png;base64,{b64encode(content).decode()}" for content in contents]
    for cells in (as_uris, contents, [{"bytes": content, "path": "x.png"} for content in contents]):
        pd.DataFrame(rows).assign(image=cells).to_parquet("rows.parquet")
        found = questions_of(scenario(data={"source": "rows.parquet", "test": 0}))
        assert [question.picture.digest for question in found] == wanted
        written = federation_of(scenario(data={"source": "rows.parquet", "test": 0})).partition.dataset.train.cells
        stored = written.stored(written.columns)
        assert Written.restored("", stored, Path(), None).contents("image") == contents


def test_other_columns_in_another_folder_with_llavas_mark():
    picture_rows()
    shutil.move("images", "set/images")
    Path("set/rows.csv").write_text("Photo;Asked;Said\nimages/0.png;<image> say one;007\n")
    columns = {"image": "photo", "question": "asked", "answer": "said"}
    given = scenario(data={"source": "set/rows.csv", "test": 0}) | {"client": {"name": "moda", "columns": columns}}
    ((picture, *texts),) = questions_of(given)
    assert (picture.content, texts) == (Path("set/images/0.png").resolve(), ["say one", "007"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "images/lost.png"}, "cannot be read: No such file"),
        ({"image": "cut.png"}, "cut.png: not a readable image"),
        ({"image": "data:image/png;base64,A"}, "is not a valid base64 data: URI"),
        ({"image": ["images/0.png", "images/1.png"]}, "is not one file"),
        ({"image": " "}, "there is no image in a column 'image'"),
        ({"question": "<image>"}, "is not a question"),
        ({"answer": None}, "is not an answer"),
    ],
)
def test_a_bad_row_is_named(change, message):
    rows = picture_rows(1)
    Path("cut.png").write_bytes(Path("images/0.png").read_bytes()[:200])
    refusal = refusal_of(scenario([rows[0], rows[1] | change]))
    assert "rows.jsonl, line 2" in refusal
    assert message in refusal


def test_a_changed_image_stops_a_resume():
    given = scenario(rounds=1)
    fedsim.run(given, "out", overrides={"model.gate": "none"})
    shutil.copy("images/1.png", "images/0.png")
    with pytest.raises(fedsim.InputError, match="data"):
        fedsim.run(given, "out", resume=True, overrides={"model.gate": "none", "rounds": 2})


def test_a_family_that_takes_images_otherwise_is_refused():
    from transformers import PaliGemmaConfig

    PaliGemmaConfig().save_pretrained("other")
    assert "Name one of these kinds: llava, idefics3" in refusal_of(scenario(), **{"model.path": "./other"})
