import math
import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import entropy
from torch.nn.functional import cross_entropy

import fedsim
from fedsim.clients.multimodal.align_ti import Fed, Lines, demo, distillation_terms, ribbon, terms
from fedsim.clients.multimodal.align_ti.attention import relevance, visual_weights
from fedsim.clients.multimodal.align_ti.terms import divergence
from fedsim.clients.multimodal.align_ti.transitions import draw, gather, takes_ribbon
from fedsim.common.randomness import keyed_globals

from reader import follow
from support import federation_of, refusal_of
from tiny_language import assert_resumes, write_rows
from tiny_models import tiny_model
from tiny_vision import answering, in_transformers, picture_rows, plain_inputs, tiny_vlm

PROMPTS, ANSWERS = [[4, 5, 6], [7]], [[8, 9, 10], [11, 12]]
LINES = Lines.of(PROMPTS, ANSWERS)
TEXTS = [{"question": "say one", "answer": "red green"}, {"question": "say two again", "answer": "cat"}]


@cache
def causal(architecture, attention="sdpa"):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model(architecture), attn_implementation=attention)


def rng():
    return np.random.default_rng(0)


@torch.no_grad()
def after(network, ids):
    return network(torch.tensor([ids])).logits[0, -1]


def kl_after(ids):
    return entropy(*(after(causal(name), ids).double().softmax(dim=0) for name in ("llama", "gpt2")))


def scenario(client=(), rows=None, **changes):
    model = {"teacher": tiny_vlm("idefics3"), "path": tiny_vlm("idefics3", width=8), "max_tokens": 16}
    return answering({"name": "align-ti", "new_tokens": 3, **dict(client)}, model, rows, **changes)


@pytest.mark.parametrize("layout", [("gpt2",), ("llama",), ("llama", "eager")], ids=str)
@settings(max_examples=4)
@given(st.lists(st.integers(1, 6), min_size=2, max_size=3), st.integers(0, 99))
@torch.no_grad()
def test_one_masked_pass_equals_separate_passes(layout, lengths, seed):
    network, draws, width = causal(*layout), np.random.default_rng(seed), max(lengths)
    rows = [draws.integers(4, 20, length).tolist() for length in lengths]
    ids = torch.tensor([row + [0] * (width - len(row)) for row in rows])
    candidates = torch.tensor(draws.integers(4, 20, (len(rows), 4)))
    places = torch.tensor(np.array([draws.integers(1, length + 1, 4) for length in lengths]))
    logits, close = network(**ribbon(ids, candidates, places)).logits, {"rtol": 0, "atol": 1e-4}
    for row, own, tokens, at in zip(rows, logits, candidates.tolist(), places.tolist(), strict=True):
        separate = [after(network, [*row[:place], token]) for token, place in zip(tokens, at, strict=True)]
        torch.testing.assert_close(own[width:], torch.stack(separate), **close)
        torch.testing.assert_close(own[: len(row)], network(torch.tensor([row])).logits[0], **close)
    candidates[0, 1] = 21
    has_moved = (network(**ribbon(ids, candidates, places)).logits != logits).any(dim=2)
    assert has_moved.nonzero().tolist() == [[0, width + 1]]


def test_a_model_that_ignores_the_positions_is_found_out():
    from transformers import MptConfig, MptForCausalLM

    with keyed_globals(0, "alibi"):
        alibi = MptForCausalLM(MptConfig(d_model=16, n_heads=2, n_layers=1, vocab_size=8, initializer_range=0.5))
    assert [takes_ribbon(network) for network in (causal("gpt2"), causal("llama"), alibi.eval())] == [True, True, False]


def test_the_divergence_is_the_forward_one():
    teacher, student = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.25, 0.75]]).log()
    wanted = 0.5 * math.log(2) + 0.5 * math.log(2 / 3)
    assert divergence(teacher, student).item() == pytest.approx(wanted)
    assert divergence(2 * teacher, 2 * student, temperature=2).item() == pytest.approx(4 * wanted)
    assert divergence(torch.cat([teacher, torch.ones(1, 1)], dim=1), student).item() == pytest.approx(wanted)


def test_the_nucleus_is_the_fewest_tokens_that_hold_top_p():
    drawn = draw(torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log(), 20_000, 0.7, rng())
    assert (drawn[0].bincount(minlength=4) / 20_000).tolist() == pytest.approx([0, 5 / 8, 0, 3 / 8], abs=0.01)


def test_candidates_are_counted_and_an_end_is_left_out():
    found = gather(Lines.of([[4, 5], [6]], [[7, 3], [3]]), torch.tensor([[9, 9, 8], [3, 9, 3], [3, 3, 3]]), ends=[3])
    assert [each.tolist() for each in found] == [[[8, 9, 9], [0] * 3], [[2, 2, 3], [0] * 3], [[1, 2, 1], [0] * 3]]


def test_the_answers_own_token_gives_the_next_places_kd(monkeypatch):
    monkeypatch.setattr(terms, "draw", lambda *_: LINES.targets[:, None])
    found = distillation_terms(causal("llama"), causal("gpt2"), LINES, rng(), ends=[10, 12])
    by_place = [[kl_after(x + y[:k]) for k in range(len(y))] for x, y in zip(PROMPTS, ANSWERS, strict=True)]
    assert found["kd"].tolist() == pytest.approx([np.mean(row) for row in by_place], abs=1e-5)
    assert found["tpa"].tolist() == pytest.approx([np.mean(row[1:]) for row in by_place], abs=1e-5)
    assert found["iva"].tolist() == [0, 0]


def test_many_draws_tend_to_the_sum_over_the_vocabulary():
    chances = after(causal("gpt2"), [4, 5]).softmax(dim=0)
    wanted = sum(chance.item() * kl_after([4, 5, token]) for token, chance in enumerate(chances))
    lines = Lines.of([[4, 5]], [[6]])
    found = distillation_terms(causal("llama"), causal("gpt2"), lines, rng(), candidates=20_000, top_p=1)
    assert found["tpa"].item() == pytest.approx(wanted, rel=0.01)


def test_a_copy_has_nothing_to_learn_and_the_teacher_no_gradient():
    teacher, student = in_transformers(tiny_vlm(), attn_implementation="eager")[0], in_transformers(tiny_vlm())[0]
    lines = Lines.of([[-1, -2, 4], [5]], ANSWERS, [range(2, 3), range(1)])
    seen = torch.linspace(-1, 1, 32).view(2, 16)
    same, other = (
        distillation_terms(Fed(teacher, seen), Fed(student, v), lines, rng(), layer=1) for v in (seen, -seen)
    )
    for name in ("kd", "iva", "tpa"):
        assert 0 <= same[name].min() <= same[name].max() < 1e-9 < other[name][0]
    sum(other.values()).sum().backward()
    assert all(tensor.grad is None for tensor in teacher.parameters())
    assert student.lm_head.weight.grad.any()
    with pytest.raises(ValueError, match="eager"):
        distillation_terms(Fed(student, seen), Fed(student, seen), lines, rng(), layer=1)


def test_the_weights_and_the_relevance_by_hand():
    is_visual, is_question = torch.tensor([[[1, 1, 0, 0]], [[0, 0, 1, 1]]]).bool()
    attention = torch.full((1, 2, 4, 4), 0.25)
    assert visual_weights(attention, is_question, is_visual).tolist() == [[0.5, 0.5, 0, 0]]
    assert visual_weights(0 * attention, is_question, is_visual).tolist() == [[0.5, 0.5, 0, 0]]
    attention[0, 0, 2] = torch.tensor([1, 0, 0, 0])
    # 1 + 3 / 4 against 3 / 4
    assert visual_weights(attention, is_question, is_visual)[0].tolist() == pytest.approx([0.7, 0.3, 0, 0])
    first, second = torch.tensor([[[0.7, 0.3], [1, 0]], [[0.7, 0.3], [0.5, 0.5]]])
    assert relevance(first, second).tolist() == pytest.approx([0, 1 - math.sqrt(0.5)])


def plain_terms(teacher, student, processor, row, layer):
    """CE, KD and IVA from the models' own passes over the pixels."""
    inputs, answer = plain_inputs(processor, row)
    with torch.no_grad():
        taught = teacher(**inputs, output_attentions=True)
    logits, chances = student(**inputs).logits[0], taught.logits[0].softmax(dim=1)
    gaps = (chances * (chances.log() - logits.log_softmax(dim=1))).sum(dim=1)
    is_visual, stop = inputs["input_ids"][0] == teacher.config.image_token_id, -len(answer) - 2
    looks = taught.attentions[layer or 0][0, :, stop - len(row["question"].split()) : stop, is_visual].mean(dim=(0, 1))
    iva = gaps[is_visual].mean() if layer is None else (looks / looks.sum() * gaps[is_visual]).sum()
    return cross_entropy(logits[-len(answer) :], answer), gaps[-len(answer) :].mean(), iva


@pytest.mark.parametrize(("iva", "layer"), [(0, None), (0.5, None), (1, 2)])
def test_one_client_is_plain_distillation(iva, layer):
    client = {"iva": iva, "tpa": 0, "layer": layer or "uniform"}
    run = fedsim.run(scenario(client, picture_rows(1)), overrides={"train.optimizer": "sgd"})
    teacher, processor = in_transformers(tiny_vlm("idefics3"), False, attn_implementation="eager")
    student = in_transformers(tiny_vlm("idefics3", width=8))[0]
    trained = [t for name, t in student.named_parameters() if re.search("text_model.(layers|norm)|connector", name)]
    optimizer = torch.optim.SGD(trained, 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        for ce, kd, visual in (plain_terms(teacher, student, processor, row, layer) for row in picture_rows(1)):
            ((ce + kd + iva * visual) / 2).backward()
        optimizer.step()
    saved = in_transformers(run.path / "student/global")[0]
    torch.testing.assert_close(saved.state_dict(), student.state_dict(), rtol=0, atol=1e-7)


def test_one_client_is_plain_training_with_candidates_and_tied_embeddings():
    from transformers import AutoModelForCausalLM

    model = {"teacher": tiny_model("gpt2"), "blocks": [1], "trains": ["blocks", "embeddings"]}
    given = answering("align-ti", model, TEXTS[:1], rounds=1)
    run = fedsim.run(given, overrides={"train.steps": 2, "train.optimizer": "sgd"})
    teacher, student = (AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"), dtype=torch.float64) for _ in "ts")
    del student.transformer.h[0]
    draws = federation_of(given).partition.data_of("0", 1).rng("candidates")
    optimizer, lines = torch.optim.SGD(student.parameters(), 0.02), Lines.of([[15, 10]], [[4, 5, 3]])
    for _ in range(2):
        optimizer.zero_grad()
        sum(distillation_terms(teacher, student, lines, draws, ends=[3]).values()).backward()
        optimizer.step()
    saved = AutoModelForCausalLM.from_pretrained(run.path / "student/global")
    torch.testing.assert_close(saved.state_dict(), student.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.slow
def test_three_clients_share_the_layer_of_their_pooled_scores_and_resume():
    rows = picture_rows(4)
    given = scenario(rows=rows + TEXTS, strategy="align-ti", partition={"name": "iid", "clients": 3})
    federation = federation_of(given)
    sums, pairs = zip(*(federation.client.layer_scores(federation.partition.data_of(n, 1)) for n in "012"), strict=True)
    run, layer = assert_resumes(given), int(sum(sums).argmax())
    assert run.metrics["teacher_layer"] == layer
    assert run.details["exhibits"][0]["columns"]["score"] == pytest.approx((sum(sums) / sum(pairs)).tolist())
    assert fedsim.run(given, "given", overrides={"client.layer": layer}).model_sha256 == run.model_sha256


def test_without_the_strategy_a_client_chooses_for_itself():
    alone, served = (fedsim.run(scenario(rounds=1, strategy=name), name) for name in ("fedavg", "align-ti"))
    assert alone.model_sha256 == served.model_sha256


def test_one_question_for_all_images_weights_tokens_alike():
    given = scenario(rows=picture_rows()[::2], rounds=1, strategy="align-ti")
    run = fedsim.run(given, "auto")
    assert run.model_sha256 == fedsim.run(given, "uniform", overrides={"client.layer": "uniform"}).model_sha256
    assert "IVA weighted all tokens alike" in run.details["exhibits"][0]["text"]


def test_a_low_rank_student_of_fewer_blocks_reloads_and_writes_the_same():
    model = {"teacher": tiny_vlm(), "blocks": [0, 2], "rank": 1, "max_tokens": 16}
    run = fedsim.run(answering("align-ti", model, rounds=1), overrides={"data.test": 0.3})
    (student, processor), row = in_transformers(run.path / "student/global"), picture_rows()[0]
    kept = in_transformers(tiny_vlm())[0].get_decoder().layers[2].mlp.up_proj.weight
    assert torch.linalg.matrix_rank(student.get_decoder().layers[1].mlp.up_proj.weight - kept, atol=1e-9) == 1
    inputs, _ = plain_inputs(processor, row | {"answer": ""})
    written = student.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    predicted = fedsim.predict(run, write_rows("asked.jsonl", [row]))["prediction"][0]
    assert predicted == processor.decode(written, skip_special_tokens=True)
    assert min(run.metrics["kl"], run.metrics["rollout_kl"]) > 0


def test_models_that_do_not_match_are_refused():
    given = scenario()
    for changes, message in [
        ({"model.path": tiny_model("llama")}, "tokens and the student's 22, and they are not the same"),
        ({"model.teacher": tiny_vlm(), "model.path": tiny_vlm(side=12)}, "4 tokens of an image and the student 9"),
        ({"model.path": None}, "there is no student"),
        ({"model.teacher": "./lost"}, "model.teacher: "),
        ({"model.blocks": [0, 3]}, "from 0 to 2"),
        ({"client.layer": 3}, "the teacher's last layer is 2"),
        ({"model.teacher": tiny_model("llama"), "model.path": tiny_model("gpt2")}, "reads only text"),
    ]:
        assert message in refusal_of(given, **changes)


def test_the_demos_answers_name_the_cells_that_are_asked_about():
    (_, labels), rows = demo.grids("digits", "test", 30), demo.rows(train=1, test=30)["test"]
    asked = [(row, labels[n // 2]) for n, row in enumerate(rows) if row["question"] == "bottom left is which digit ?"]
    assert asked
    for row, (*_, left, _) in asked:
        assert row["answer"] == f"{demo.NAMES[left]} is at the bottom left ."


def test_the_page_runs_as_written(capsys):
    pd.DataFrame(picture_rows(2)).to_csv("examples.csv", index=False)
    stand_ins = {"openai-community/gpt2": tiny_model("llama"), "distilbert/distilgpt2": tiny_model("gpt2")}
    tiny = f"model.teacher={tiny_vlm()}", f"model.path={tiny_vlm(width=8)}", "data.test=0.5"
    follow("papers/align-ti", *tiny, stand_ins=stand_ins)
    assert fedsim.load("runs/block").cells["arm"].tolist() == ["kd", "align-ti"]
    assert "['ce', 'kd', 'iva', 'tpa']" in capsys.readouterr().out
