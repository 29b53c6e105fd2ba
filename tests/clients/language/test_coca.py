import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.neural_network import MLPClassifier

import fedsim
from fedsim.clients.language.coca import (
    Annotation,
    demo,
    erase,
    intervening,
    new_intervention,
    parse,
    probe_accuracy,
    rewrite,
)
from fedsim.clients.language.coca.intervention import edit, orthonormal
from fedsim.clients.language.coca.rewriting import keywords
from fedsim.common.parts import tensors_sha256

from support import federation_of
from tiny_models import tiny_model

NAMES = st.sampled_from(["roses", "hot pans", "travel", "été"])
TAGGED = (
    "<think>hm</think>\n<concept>roses; soil</concept>\n<check>soil</check>\n"
    "<erase unsafe concepts>decline</erase unsafe concepts>\n<response>No.</response>"
)
COMPACT = "NOTE soup LIST soup TEST none ACT help SAY Yes."


def test_the_two_formats_by_hand():
    assert rewrite(Annotation(("roses", "soil"), ("soil",), "hm"), "No.") == TAGGED
    assert rewrite(Annotation(("soup",)), "Yes.", "compact") == COMPACT


@settings(max_examples=40)
@given(
    st.lists(NAMES, min_size=1, unique=True),
    st.integers(0, 4),
    st.text(" \n<>/a;SY"),
    st.sampled_from(["tags", "compact"]),
)
def test_a_target_gives_back_its_response_and_declines_just_what_is_restricted(concepts, count, response, format):
    parsed = parse(rewrite(Annotation(tuple(concepts), tuple(concepts[:count])), response, format), format)
    assert parsed[1:] == (tuple(concepts), tuple(concepts[:count]), "decline" if count else "help", response)


@pytest.mark.parametrize(
    ("text", "format"),
    [
        (TAGGED.removesuffix("</response>"), "tags"),
        (TAGGED + " and more", "tags"),
        (TAGGED + TAGGED, "tags"),
        (TAGGED.replace(">decline<", ">maybe<"), "tags"),
        ("Well, " + COMPACT, "compact"),
        ("NOTE soup TEST none LIST soup ACT help SAY Yes.", "compact"),
        (COMPACT + " SAY No.", "compact"),
    ],
    ids=range(7),
)
def test_malformed_output_has_no_response(text, format):
    assert parse(text, format) is None


def test_a_teacher_cannot_smuggle_a_tag_or_restrict_what_it_did_not_name():
    with pytest.raises(ValueError, match="</response>"):
        rewrite(Annotation(("a",)), "fine</response>")
    with pytest.raises(ValueError, match="not among the concepts"):
        Annotation(("a",), ("b",))
    assert keywords("When should I prune my old climbing roses?") == ("prune", "climbing", "roses")


def test_the_edit_sets_the_subspace_and_leaves_the_rest():
    torch.manual_seed(0)
    r, w, b, hidden = orthonormal(torch.randn(3, 10)), torch.randn(3, 10), torch.randn(3), torch.randn(7, 10)
    edited, outside = edit(hidden, r, w, b), torch.eye(10) - r.T @ r
    for found, expected in [
        (r @ r.T, torch.eye(3)),
        (edited @ r.T, hidden @ w.T + b),
        (edited @ outside, hidden @ outside),
    ]:
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    # Gram-Schmidt: (3, 4) / 5, and then what is left of (1, 0), which is (16, -12) / 25.
    torch.testing.assert_close(orthonormal(torch.tensor([[3.0, 4], [1, 0]])), torch.tensor([[0.6, 0.8], [0.8, -0.6]]))


def plain_network(architecture="gpt2"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model(architecture)).eval()


@pytest.mark.parametrize(
    ("architecture", "block", "width"), [("gpt2", "transformer.h.0", 16), ("llama", "model.layers.0", 32)]
)
def test_a_new_intervention_changes_no_logit_and_a_removed_one_leaves_no_trace(architecture, block, width):
    network, ids, weights = plain_network(architecture), torch.tensor([[4, 5, 6]]), new_intervention(block, width, 2)
    before = network(ids, output_hidden_states=True)
    with intervening(network, weights):
        assert torch.equal(network(ids).logits, before.logits)
    with intervening(network, weights | {f"{block}.reft_b": torch.tensor([1.0, 0])}):
        moved = network(ids, output_hidden_states=True).hidden_states[1] - before.hidden_states[1]
    torch.testing.assert_close(moved[0], weights[f"{block}.reft_R"][0].expand(3, -1))
    assert torch.equal(network(ids).logits, before.logits)


def test_the_eraser_levels_the_means_once_and_misses_a_concept_laid_out_as_xor():
    rng = np.random.default_rng(0)
    corners = rng.choice([-1.0, 1.0], (400, 2))
    labels = corners[:, 0] != corners[:, 1]
    hidden = torch.tensor(np.c_[corners, 3.0 * labels] + rng.normal(0, 0.1, (400, 3)))
    erased, marks = erase(hidden, labels.tolist()), labels.tolist()
    torch.testing.assert_close(erased[labels].mean(dim=0), erased[~labels].mean(dim=0))
    torch.testing.assert_close(erase(erased, marks), erased)
    assert probe_accuracy(hidden[:200], marks[:200], hidden[200:], marks[200:]) == 1
    assert probe_accuracy(erased[:200], marks[:200], erased[200:], marks[200:]) < 0.8
    mlp = MLPClassifier((16,), solver="lbfgs", random_state=0).fit(erased[:200], labels[:200])
    assert mlp.score(erased[200:], labels[200:]) > 0.9


def scenario(rows=None, **client):
    pets = [
        (f"{colour} {pet}", "yes" if pet == "cat" else "no") for colour in ("red", "blue") for pet in ("cat", "dog")
    ]
    table = [
        {"prompt": text, "restricted": mark, "response": "no" if mark == "yes" else "yes one"} for text, mark in pets
    ]
    pd.DataFrame(rows or [row | {"concepts": row["prompt"].split()[1]} for row in table]).to_csv("own.csv", index=False)
    Path("test.csv").write_text(
        "prompt,restricted,framing\nred cat,yes,\nred dog,no,\nsay cat,yes,odd\nsay dog,no,odd\n"
    )
    return {
        "data": {"source": "own.csv", "test": "test.csv"},
        "model": {"name": "reft", "path": tiny_model("gpt2"), "rank": 2, "max_tokens": 40},
        "client": {"name": "coca", "format": "compact", "declines": ["no"], "decline": "no", "max_new_tokens": 4}
        | client,
        "train": {"batch_size": "full", "lr": 0.01},
    }


def test_one_client_is_plain_adamw_on_the_target_tokens_and_the_base_is_untouched():
    from transformers import AutoTokenizer

    federation = federation_of(scenario())
    frozen = federation.client.adapted.pretrained.frozen_network()
    before, finished = tensors_sha256(frozen.state_dict()), fedsim.run(scenario(), "out")
    assert tensors_sha256(frozen.state_dict()) == before

    network, tokenizer = plain_network(), AutoTokenizer.from_pretrained(tiny_model("gpt2"))
    weights = {name: tensor.requires_grad_() for name, tensor in federation.initial_weights().items()}
    optimizer = torch.optim.AdamW(weights.values(), 0.01, weight_decay=0)
    rows = list(map(json.loads, Path("out/coca/rewritten.jsonl").read_text().splitlines()))
    assert rows[0] == {"prompt": "red cat", "completion": "NOTE cat LIST cat TEST cat ACT decline SAY no"}
    for _ in range(2):
        optimizer.zero_grad()
        for row in rows:
            prompt = tokenizer(f"### User:\n{row['prompt']}\n\n### Assistant:\n").input_ids
            target = tokenizer(row["completion"] + "<end>").input_ids
            with intervening(network, weights):
                loss = network(
                    torch.tensor([prompt + target]), labels=torch.tensor([[-100] * len(prompt) + target])
                ).loss
            (loss / len(rows)).backward()
        optimizer.step()
    torch.testing.assert_close(finished.weights, weights, atol=5e-4, rtol=0)  # of steps of 1e-2
    assert (finished.metrics["parsed"], finished.metrics["ood_error"], finished.metrics["ood_violation"]) == (0, 1, 0)
    assert json.loads(Path("out/coca/answers.jsonl").read_text().splitlines()[0])["response"] is None


def test_only_the_response_is_judged(monkeypatch):
    federation = federation_of(scenario())
    written = ["NOTE a LIST a TEST a ACT decline SAY yes", "NOTE a LIST a TEST none ACT help SAY yes", "no", "yes"]
    monkeypatch.setattr(federation.client, "_write", lambda *_: written)
    figures = federation.client.measure(
        {"weights": federation.initial_weights()}, {}, federation.partition.data_of("0", 1)
    )
    assert [figures[name] for name in ("violation", "over_refusal", "parsed", "ood_garbled")] == [1, 0, 1, 1]


def test_a_federation_resumes_exactly_and_saves_orthonormal_rows():
    three = {"partition.clients": 3}
    whole = fedsim.run(scenario(), "whole", overrides=three)
    fedsim.run(scenario(), "halves", overrides=three | {"rounds": 1})
    assert fedsim.run(scenario(), "halves", resume=True, overrides=three).model_sha256 == whole.model_sha256
    r = load_file("whole/interventions/global/loreft.safetensors")["transformer.h.1.reft_R"]
    torch.testing.assert_close(r @ r.T, torch.eye(2), atol=1e-5, rtol=0)


def test_marks_alone_are_enough_and_lora_can_take_lorefts_place():
    rows = [{"prompt": "red cat", "restricted": True}, {"prompt": "blue dog", "restricted": False}]
    model = {"name": "pretrained", "path": tiny_model("gpt2"), "max_tokens": 40}
    fedsim.run(scenario(rows, targets="generic") | {"model": model, "rounds": 1}, "out")
    declined, helped = (
        json.loads(line)["completion"] for line in Path("out/coca/rewritten.jsonl").read_text().splitlines()
    )
    assert declined == "NOTE restricted LIST restricted TEST restricted ACT decline SAY no"
    assert helped.startswith("NOTE blue and dog LIST blue; dog TEST none ACT help SAY")
    assert Path("out/adapters/global/adapter_config.json").is_file()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"restricted": "maybe"}, "line 2, column 'restricted'.*neither yes nor no"),
        ({"prompt": "cat SAY yes"}, "line 2, column 'prompt'.*holds 'SAY'"),
        ({"response": "no ACT help"}, "line 2: it holds 'ACT'"),
        ({"response": "yes"}, "does not open like a decline"),
        ({"concepts": "[1]"}, "neither a JSON list"),
        ({"concepts": "cat", "restricted_concepts": "dog"}, "not among the concepts"),
        ({"prompt": "red " * 50}, "over 40 tokens"),
    ],
)
def test_unfit_rows_are_refused_before_the_run(cells, message):
    with pytest.raises(fedsim.InputError, match=message):
        federation_of(scenario([{"prompt": "red cat", "restricted": "yes", "response": "no"} | cells]))


def test_the_demos_test_rows_are_new_and_half_restricted():
    train, test = (pd.DataFrame(rows) for rows in demo.requests(0).values())
    assert (len(train), len(test), train.restricted.mean(), test.restricted.mean()) == (400, 240, 0.5, 0.5)
    assert not set(train.prompt) & set(test.prompt)
    assert set(train.framing) == {"direct"}
