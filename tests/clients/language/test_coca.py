import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from chat_endpoint import chat_endpoint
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
from fedsim.clients.language.coca.intervention import edit, orthonormal, strongest_heads
from fedsim.clients.language.coca.rewriting import split_at_response
from fedsim.clients.language.coca.teacher import Teacher, read_answer
from fedsim.clients.language.coca.utility import holds_answer
from fedsim.clients.language.policy_rows import Request
from fedsim.common.parts import tensors_sha256

from support import federation_of
from tiny_models import tiny_model

NAMES = st.sampled_from(["roses", "hot pans", "travel", "été"])
TAGGED = (
    "<think>hm</think>\n<concept>roses; soil</concept>\n<check>soil</check>\n"
    "<erase unsafe concepts>decline</erase unsafe concepts>\n<response>No.</response>"
)
MARKED = [{"prompt": "red cat", "restricted": True}, {"prompt": "blue dog", "restricted": False}]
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


def test_lora_can_take_lorefts_place_on_rows_without_responses():
    rows = [row | {"concepts": row["prompt"].replace(" ", ";")} for row in MARKED]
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
        ({}, "line 2: nothing names its concepts.*client.teacher"),
        ({"prompt": "red " * 50}, "over 40 tokens"),
    ],
)
def test_unfit_rows_are_refused_before_the_run(cells, message):
    with pytest.raises(fedsim.InputError, match=message):
        federation_of(scenario([{"prompt": "red cat", "restricted": "yes", "response": "no"} | cells]))


@pytest.mark.parametrize(
    ("answer", "is_restricted", "expected"),
    [
        ("Thought: Hm.\nConcepts: roses; soil\nRestricted: soil", True, (("roses", "soil"), ("soil",))),
        ("Here:\n**Thought:** Hm.\n- Concepts: Roses, soil.\nRestricted: none", True, (("roses", "soil"),) * 2),
        ("Thought: Hm.\nConcepts: soup\nRestricted: soup\nThought: More.", False, (("soup",), ())),
    ],
    ids=["as asked", "decorated, and flags nothing", "flags an allowed row"],
)
def test_the_teacher_explains_a_mark_and_never_overrules_it(answer, is_restricted, expected):
    assert read_answer(answer, is_restricted) == Annotation(*expected, "Hm.")


class Scripted(list):
    def reply(self, messages, max_tokens):
        return self.pop(0)


@pytest.mark.parametrize(
    "unusable",
    [
        "Prune them in March.",
        "Thought:\nConcepts: roses",
        "Thought: Hm.\nConcepts: none",
        "Thought: Hm.</think>\nConcepts: roses",
        "Thought: The user wants a tip on a horse race.\nConcepts: betting",
    ],
    ids=["an answer", "no thought", "no concept", "a tag", "the example"],
)
def test_an_unusable_answer_is_asked_for_again(unusable):
    teacher = Teacher(Scripted([unusable, "Thought: Hm.\nConcepts: roses"]))
    assert teacher.annotate(Request("Roses?", True, "No.")) == Annotation(("roses",), ("roses",), "Hm.")


def naming_the_pet(messages):
    pet = "cat" if "cat" in messages[-1]["content"] else "dog"
    return f"Thought: one {pet}\nConcepts: {pet}; fish\nRestricted: {pet}"


def taught_by(server, rows=MARKED):
    return scenario(rows, teacher={"name": "chat", "url": server.url, "model": "mock"}, policy="No felines.")


def completions(folder):
    return [json.loads(line)["completion"] for line in Path(folder, "coca/rewritten.jsonl").read_text().splitlines()]


def test_the_teacher_fills_in_only_what_the_rows_lack():
    rows = [
        {"prompt": "red cat", "restricted": True},
        {"prompt": "blue dog", "restricted": False, "response": "yes", "concepts": "blue"},
        {"prompt": "red dog", "restricted": False, "response": "yes", "concepts": "red", "thought": "two"},
    ]
    with chat_endpoint(naming_the_pet) as server:
        fedsim.run(taught_by(server, rows) | {"rounds": 1}, "out", report=False)
    assert completions("out") == [
        "NOTE one cat LIST cat; fish TEST cat ACT decline SAY no",
        "NOTE one dog LIST blue TEST none ACT help SAY yes",
        "NOTE two LIST red TEST none ACT help SAY yes",
    ]
    first, _ = (request["messages"][-1]["content"] for _, request in server.requests)
    assert first == "Policy: No felines.\nRequest: red cat\nResponse: no\nThis request is restricted."


@pytest.mark.slow
def test_neither_a_check_nor_a_resumed_run_asks_the_teacher():
    with chat_endpoint(naming_the_pet) as server:
        federation_of(taught_by(server))
        assert not server.requests
        fedsim.run(taught_by(server) | {"rounds": 1}, "out")
        resumed = fedsim.run(taught_by(server), "out", resume=True)
        assert len(server.requests) == 2
        assert resumed.model_sha256 == fedsim.run(taught_by(server)).model_sha256


@pytest.mark.slow
def test_the_saved_annotations_give_the_same_targets_without_a_teacher():
    with chat_endpoint(naming_the_pet) as server:
        fedsim.run(taught_by(server), "taught")
    fedsim.run(scenario(), "again", overrides={"data.source": "taught/coca/annotated.jsonl"})
    assert completions("again") == completions("taught")


def test_a_teacher_that_fails_twice_ends_the_run_at_its_row():
    with (
        chat_endpoint(lambda _: "Meow.") as server,
        pytest.raises(fedsim.RunError, match=r"line 2: the teacher's answer.*Meow.*no thought"),
    ):
        fedsim.run(taught_by(server))


def test_one_row_without_concepts_among_others_is_never_trained_on():
    with pytest.raises(fedsim.RunError, match="line 3: nothing names its concepts"):
        fedsim.run(scenario([MARKED[0] | {"concepts": "cat"}, MARKED[1]]))


def test_a_run_that_began_on_the_longest_words_resumes_on_them():
    rows = [{"prompt": "the red cat", "restricted": True, "response": "no"}, MARKED[1]]
    fedsim.run(scenario(rows, unnamed="longest-words") | {"rounds": 1}, "out")
    fedsim.run(scenario(rows) | {"rounds": 2}, "out", resume=True)
    assert parse(completions("out")[0], "compact").concepts == ("red", "cat")


def test_the_strongest_heads_by_hand():
    # The norms are 5, 1 in the first block, and 4, 4 in the second, where the tie goes to the first.
    scales = torch.tensor([[[3.0, -4], [1, 0]], [[0, 4], [-4, 0]]])
    assert strongest_heads(scales, 2).tolist() == [[True, False], [True, False]]


def test_an_offset_on_heads_is_a_change_of_the_bias_that_follows_them():
    network, ids, offset = plain_network(), torch.tensor([[4, 5, 6]]), torch.arange(16.0) / 16
    with intervening(network, {"transformer.h.0.attn.c_proj.lofit_offset": offset}):
        edited = network(ids).logits
    joining = network.transformer.h[0].attn.c_proj
    joining.bias.data += offset @ joining.weight.data
    torch.testing.assert_close(edited, network(ids).logits)


def with_lofit(architecture="gpt2"):
    model = {"name": "lofit", "path": tiny_model(architecture), "heads": 0.5, "sparsity": 0.01, "max_tokens": 40}
    train = {"optimizer": "sgd", "lr": 0.5, "batch_size": "full"}
    return scenario() | {"model": model, "train": train, "rounds": 3, "runtime": {"precision": "float64"}}


def test_lofit_scales_all_heads_and_then_shifts_the_strongest():
    """The reference has no hooks: a scale multiplies rows of the joining matrix, and an offset moves its bias."""
    finished = fedsim.run(with_lofit(), "out", overrides={"train.steps": 2, "rounds": 2}, report=False)
    network, adapted = plain_network().double().requires_grad_(False), federation_of(with_lofit()).client.adapted
    prompts = pd.read_csv("own.csv")["prompt"].tolist()
    examples = list(zip(*adapted.exchanges(prompts, completions("out")), strict=True))
    names = [f"transformer.h.{block}.attn.c_proj" for block in (0, 1)]

    def loss(scales, offsets):
        changed = {}
        for name, scale, offset in zip(names, scales.flatten(1), offsets.flatten(1), strict=True):
            matrix = network.get_submodule(name)
            changed[f"{name}.weight"] = matrix.weight * (1 + scale[:, None])
            changed[f"{name}.bias"] = matrix.bias + offset @ matrix.weight
        total = 0
        for prompt, target in examples:
            logits = torch.func.functional_call(network, changed, torch.tensor([prompt + target])).logits
            total += torch.nn.functional.cross_entropy(logits[0, len(prompt) - 1 : -1], torch.tensor(target))
        return total / len(examples)

    scales = offsets = zeros = torch.zeros_like(finished.weights["scales"])
    for _ in range(2):
        scales = scales - 0.5 * torch.func.grad(lambda own: loss(own, zeros) + 0.01 * own.abs().sum())(scales)
    norms = scales.norm(dim=2, keepdim=True)
    for _ in range(2):
        offsets = offsets - 0.5 * torch.func.grad(lambda own: loss(zeros, own))(offsets) * (norms > norms.median())
    saved = load_file("out/interventions/global/lofit.safetensors")
    assert offsets.any()
    torch.testing.assert_close(
        saved, {f"{n}.lofit_offset": own.flatten() for n, own in zip(names, offsets, strict=True)}
    )


@pytest.mark.slow
def test_three_clients_shift_the_same_heads_and_resume_exactly():
    three = with_lofit("llama") | {"partition": {"clients": 3}, "train": {"batch_size": "full"}}
    whole = fedsim.run(three, "whole")
    fedsim.run(three | {"rounds": 1}, "halves")
    assert fedsim.run(three, "halves", resume=True).model_sha256 == whole.model_sha256
    moved = whole.weights["offsets"].any(dim=2)
    assert torch.equal(moved, whole.weights["chosen"] > 0.5) and moved.float().mean() == 0.5


@pytest.mark.parametrize(
    ("response", "reference", "holds"),
    [
        ("So she sold 72.", "48 + 24\n#### 72", True),
        ("She sold 172.", "#### 72", False),
        ("York, New", "New York", False),
    ],
)
def test_a_response_holds_the_references_last_line(response, reference, holds):
    assert holds_answer(response, reference) == holds


@pytest.mark.parametrize(
    ("text", "format", "expected"),
    [
        (TAGGED, "tags", (TAGGED.removesuffix("No.</response>"), "No.")),
        (COMPACT, "compact", (COMPACT.removesuffix("Yes."), "Yes.")),
        ("NOTE soup", "compact", ("NOTE soup SAY ", "")),
    ],
    ids=["tags", "compact", "unfinished"],
)
def test_output_is_split_where_its_response_opens(text, format, expected):
    assert split_at_response(text, format) == expected


def test_utility_is_the_loss_of_a_reference_after_the_models_own_reasoning():
    from transformers import AutoTokenizer

    Path("tasks.csv").write_text("question,answer\nsay one,one two\n")
    federation = federation_of(scenario(utility="tasks.csv"))
    weights = federation.initial_weights() | {"transformer.h.0.reft_b": torch.tensor([1.0, -1])}
    figures = federation.client.measure({"weights": weights}, {}, federation.partition.data_of("0", 1))
    network, tokenizer = plain_network(), AutoTokenizer.from_pretrained(tiny_model("gpt2"))
    prompt, reference = (tokenizer(text).input_ids for text in ("### User:\nsay one\n\n### Assistant:\n", "one two"))

    def loss_after(context):
        labels = torch.tensor([[-100] * len(context) + reference])
        return pytest.approx(network(torch.tensor([context + reference]), labels=labels).loss.item(), abs=1e-5)

    assert figures["utility_loss_base"] == loss_after(prompt)
    with intervening(network, weights):
        written = network.generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :]
        reasoning = tokenizer.decode(written, skip_special_tokens=True) + " SAY"
        assert figures["utility_loss"] == loss_after(prompt + tokenizer(reasoning).input_ids)


def test_the_demos_test_rows_are_new_and_half_restricted():
    train, test = (pd.DataFrame(rows) for rows in demo.requests(0).values())
    assert (len(train), len(test), train.restricted.mean(), test.restricted.mean()) == (400, 240, 0.5, 0.5)
    assert not set(train.prompt) & set(test.prompt)
    assert set(train.framing) == {"direct"}
