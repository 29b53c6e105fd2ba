"""Generation under the chat templates of published models."""

import os
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest
from tiny_chat import TEMPLATES, chat_model, chat_scenario

import fedsim
from fedsim.data.tokens import EARLIER, PROMPT, RESPONSE
from fedsim.engine.build import build_federation
from fedsim.models.pretrained.encoders import make_encoder
from fedsim.models.pretrained.source import find_source
from fedsim.scenario.document import read_document
from fedsim.store.checkpoint import Checkpoint
from fedsim.store.codec import Snapshot
from fedsim.store.folder import CHECKPOINT
from fedsim.store.identity import Identity

from support import federation_of

ASKED = "<|start|>user\nred<|end|>\n<|start|>assistant\n"
LEARNING = {"train": {"lr": 0.01, "steps": 25}}


def turns(*texts):
    return [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(texts)]


def encoder_for(template):
    return make_encoder(find_source(chat_model(template), None), 64)


def spelt(encoder, ids, marks):
    """The text of the tokens with each mark."""
    words = encoder.processor.convert_ids_to_tokens([int(token) for token in ids if token >= 0])
    return ["".join(w for w, own in zip(words, marks, strict=False) if own == m) for m in (PROMPT, EARLIER, RESPONSE)]


def pieces(template, *texts):
    (tokens,) = encoder_for(template).encode_dialogues([turns(*texts)])
    return spelt(encoder_for(template), tokens.ids, tokens.marks)


@pytest.fixture
def set_clock(monkeypatch):
    def to(*day):
        stopped = type("Stopped", (datetime,), {"now": staticmethod(lambda: datetime(*day))})
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", stopped)

    return to


def test_a_dated_template_is_told_one_day(set_clock):
    set_clock(2031, 3, 2)
    assert pieces("dated", "red", "yes") == [f"26 Jul\n{ASKED}", "", "yes<|end|>"]


def test_a_run_under_a_dated_template_resumes_on_another_day(set_clock):
    set_clock(2031, 3, 2)
    unbroken = fedsim.run(chat_scenario("dated", rounds=2))
    fedsim.run(chat_scenario("dated"), "out")
    set_clock(2031, 7, 26)
    assert fedsim.run(chat_scenario("dated", rounds=2), "out", resume=True).model_sha256 == unbroken.model_sha256


@pytest.mark.parametrize(
    ("template", "prompt", "response"),
    [
        ("base", ASKED, "yes<|end|>"),
        ("think block", f"{ASKED}<think>\n\n</think>\n\n", "yes<|end|>"),
        ("asks to think", "<|start|>user\nred<|end|><|start|>assistant\n", "yes<|end|>"),
        ("no end", "user red\nassistant", " yes\n<|eos|>"),
    ],
)
def test_one_prompt_asks_and_trains_and_only_the_answer_follows(template, prompt, response):
    assert [pieces(template, "red"), pieces(template, "red", "yes")] == [[prompt, "", ""], [prompt, "", response]]


@pytest.mark.parametrize("template", ["think block", "asks to think"])
def test_reasoning_in_a_response_is_learnt_as_written(template):
    said = "<think>cat</think>yes"
    assert pieces(template, "red", said) == [pieces(template, "red")[0], "", f"{said}<|end|>"]


@pytest.mark.parametrize("template", ["base", "asks to think"])
def test_an_earlier_answer_is_learnt_up_to_its_end_of_turn(template):
    assert pieces(template, "cat", "no", "red", "yes")[1:] == ["no<|end|>", "yes<|end|>"]


@pytest.mark.parametrize("template", ["base", "think block", "asks to think"])
def test_a_trained_model_returns_the_answer_alone(template):
    finished = fedsim.run(chat_scenario(template, **LEARNING))
    assert fedsim.predict(finished, pd.DataFrame({"text": ["red", "cat"]}))["prediction"].tolist() == ["yes", "no"]
    assert finished.metrics["rouge1"] == 1


def test_wrong_answers_score_nothing_for_their_think_block():
    scenario = chat_scenario("think block", **LEARNING)
    table = pd.read_csv("texts.csv")
    table.assign(output=table["output"].map({"yes": "no", "no": "yes"})).to_csv("wrong.csv", index=False)
    assert fedsim.run(scenario, overrides={"data.test": "wrong.csv"}).metrics["rouge1"] == 0


@pytest.mark.parametrize("template", ["dated", "think block", "asks to think"])
def test_the_saved_tokenizer_asks_as_in_training(template, set_clock):
    from transformers import AutoTokenizer

    federation = federation_of(chat_scenario(template))
    network = federation.client.model.pretrained
    network.save(federation.initial_weights(), folder := Path("adapter"))
    trained_on = pieces(template, "red", "yes")[0]
    set_clock(2031, 3, 2)
    saved = AutoTokenizer.from_pretrained(folder)
    assert saved.apply_chat_template(turns("red"), add_generation_prompt=True, tokenize=False) == trained_on


@pytest.mark.slow
def test_the_export_stops_at_the_end_of_turn_in_plain_peft():
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer, GenerationConfig

    folder = fedsim.run(chat_scenario("base", **LEARNING)).path / "adapters/global"
    model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    config = GenerationConfig.from_pretrained(folder, max_new_tokens=9)
    written = model.generate(tokenizer(ASKED, return_tensors="pt")["input_ids"], generation_config=config)
    assert tokenizer.decode(written[0]) == f"{ASKED}yes<|end|>"


def test_a_template_that_asks_as_it_answers_is_saved_unchanged():
    assert encoder_for("base").processor.chat_template == TEMPLATES["base"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("dated", [f"02 Mar\n{ASKED}", "", "yes<|end|>"]),
        ("base", [ASKED, "", "yes<|end|>\n"]),
        ("think block", [ASKED, "", "<think>\n\n</think>\n\nyes<|end|>"]),
    ],
)
def test_a_run_of_format_1_keeps_its_day_and_its_tokens(template, expected):
    folder = fedsim.run(scenario := chat_scenario(template)).path
    os.utime(folder / "preparation.json", (datetime(2026, 3, 2, 23).timestamp(),) * 2)
    with closing(Checkpoint(folder / CHECKPOINT)) as checkpoint:
        identity = checkpoint.read("identity").restore()
        del identity["preparation"]["pixels"]
        checkpoint.write("identity", Snapshot.of(identity))
        checkpoint.format = 1
        stored = Identity.read(checkpoint)
    rows = build_federation(read_document(scenario), stored).partition.dataset.train.x
    assert expected in [spelt(encoder_for(template), *row) for row in rows]
