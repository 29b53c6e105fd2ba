import json
import math

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.clients.language.repo import log_ratio, negative_regret, preference_loss
from fedsim.clients.language.repo.demo import long_words, pairs
from fedsim.clients.language.repo.pairs import read_pairs

from support import federation_of, refusal_of
from tiny_language import (
    assert_resumes,
    assert_same_adapter,
    in_peft,
    plain_log_probs,
    tuning,
    write_rows,
)
from tiny_models import WORDS, tiny_model

VARIANTS = ("paper", "code")
END = 3
ROWS = [
    {"prompt": "say one", "chosen": "red green", "rejected": "cat", "site": "a"},
    {"prompt": "say two again", "chosen": "blue", "rejected": "dog fish cat", "site": "a"},
    {"prompt": "three", "chosen": "green green red", "rejected": "fish no", "site": "b"},
    {"prompt": "one two", "chosen": "red", "rejected": "dog", "site": "c"},
]
LOGPS = {"chosen_logps": [-0.5, -1.0, -2.0], "rejected_logps": [-0.1, -3.0]}


def ids(text):
    return [4 + WORDS.index(word) for word in text.split()]


def draw(*shape, seed=0):
    return -3 * torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def by_loops(policy, reference, behaviour, variant):
    total, length = 0, len(policy)
    for t in range(length):
        window = range(t + (variant == "paper"), length)
        total += policy[t] - reference[t] + sum(policy[j] - behaviour[j] for j in window) / max(len(window), 1)
    return total if variant == "paper" else total / length


def pairs_of(rows, **client):
    federation = federation_of(tuning({"name": "repo", **client}, rows))
    cells = federation.partition.dataset.train.cells
    return read_pairs(cells, federation.client.adapted.encoder, federation.client.chat)


def test_the_worked_case():
    policy = torch.tensor([[-1, -2, -0.5], [-2, -1, math.nan]])
    reference = torch.tensor([[-1.5, -2, -1], [-1, -1, 7]])
    behaviour = torch.tensor([[-0.5, -1, -0.25], [-1, -0.5, 7]])
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    # Chosen: the ratios add up to 1, and the gaps are -0.5, -1 and -0.25. Rejected: -1, and the gaps -1 and -0.5.
    # paper: 1 - 1.25 / 2 - 0.25 and -1 - 0.5. code: (1 - 1.75 / 3 - 1.25 / 2 - 0.25) / 3 and (-1 - 0.75 - 0.5) / 2.
    paper, code = (negative_regret(policy, reference, behaviour, mask, variant) for variant in VARIANTS)
    assert paper.tolist() == pytest.approx([0.125, -1.5])
    assert code.tolist() == pytest.approx([-0.152778, -1.125], abs=1e-6)
    losses = [preference_loss(*paper), preference_loss(*code), preference_loss(*code, rejected_weight=0.5)]
    assert losses == pytest.approx([0.179745, 0.320808, 0.509125], abs=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_is_dpo_when_the_policy_wrote_the_responses(variant):
    policy, reference, mask = (
        draw(2, 5).requires_grad_(),
        draw(2, 5, seed=1),
        torch.arange(5) < torch.tensor([[5], [3]]),
    )
    ratios = [(policy - reference)[0].sum(), (policy - reference)[1, :3].sum()]
    margin = ratios[0] - ratios[1] if variant == "paper" else ratios[0] / 5 - ratios[1] / 3
    dpo = (1 + (-0.3 * margin).exp()).log()
    (expected,) = torch.autograd.grad(dpo, policy)
    for scores, has_same_gradient in (
        (log_ratio(policy, reference, mask, normalised=variant == "code"), True),
        (negative_regret(policy, reference, policy, mask, variant), True),
        (negative_regret(policy, reference, policy.detach(), mask, variant), False),
    ):
        loss = preference_loss(*scores, scale=0.3)
        assert loss.item() == pytest.approx(dpo.item())
        assert torch.allclose(torch.autograd.grad(loss, policy)[0], expected) == has_same_gradient


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_behaviour_is_a_deterministic_one_and_equal_policies_give_ln_2(variant):
    policy, reference, mask = draw(2, 4), draw(2, 4, seed=1), torch.ones(2, 4)
    deterministic = negative_regret(policy, reference, torch.zeros(2, 4), mask, variant)
    assert torch.equal(negative_regret(policy, reference, None, mask, variant), deterministic)
    assert preference_loss(*negative_regret(policy, policy, policy, mask, variant)) == pytest.approx(math.log(2))


@pytest.mark.parametrize("variant", VARIANTS)
def test_later_tokens_weigh_more_by_harmonic_numbers(variant):
    def harmonic(n):
        return sum(1 / k for k in range(1, n + 1))

    policy = draw(1, 6).requires_grad_()
    negative_regret(policy, draw(1, 6, seed=1), draw(1, 6, seed=2), torch.ones(1, 6), variant).backward()
    top, divisor = (5, 1) if variant == "paper" else (6, 6)
    assert policy.grad[0].tolist() == pytest.approx(
        [(1 + harmonic(top) - harmonic(6 - j)) / divisor for j in range(1, 7)]
    )


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6)), min_size=1, max_size=4), st.sampled_from(VARIANTS))
def test_a_score_is_that_of_the_double_loop_whatever_lies_around_it(spans, variant):
    values, places = draw(3, len(spans), 9), torch.arange(9)
    mask = torch.stack([(places >= start) & (places < start + length) for start, length in spans])
    expected = [by_loops(*values[:, row, mask[row]].tolist(), variant) for row in range(len(spans))]
    assert negative_regret(*values.where(mask, -math.inf), mask, variant).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    "client",
    [{"variant": "paper", "scale": 0.2}, {"loss": "repo-det", "rejected_weight": 0.5, "sft": 0.3}, {"loss": "dpo"}],
    ids=str,
)
def test_one_client_is_a_plain_loop_in_peft(client):
    rows = [ROWS[0] | LOGPS, *ROWS[1:]]
    scenario = tuning({"name": "repo"} | client, rows, train={"optimizer": "adam", "lr": 0.02, "batch_size": "full"})
    network = in_peft(fedsim.run(scenario, "start", overrides={"train.lr": 0, "rounds": 1}), trainable=True)
    optimizer = torch.optim.Adam([tensor for tensor in network.parameters() if tensor.requires_grad], 0.02)

    def score(row, side):
        prompt, response = ids(row["prompt"]), [*ids(row[side]), END]
        with network.disable_adapter(), torch.no_grad():
            reference = plain_log_probs(network, prompt, response)
        policy = plain_log_probs(network, prompt, response)
        if client.get("loss") == "dpo":
            return 0.1 * (policy - reference).sum(), policy
        behaviour = ("loss" not in client and row.get(f"{side}_logps")) or [0] * len(response)
        return client.get("scale", 1) * by_loops(policy, reference, behaviour, client.get("variant", "code")), policy

    for _ in range(2):
        optimizer.zero_grad()
        for row in rows:
            (chosen, policy), (rejected, _) = score(row, "chosen"), score(row, "rejected")
            margin = chosen - client.get("rejected_weight", 1) * rejected
            ((-margin.sigmoid().log() - client.get("sft", 0) * policy.mean()) / len(rows)).backward()
        optimizer.step()
    assert_same_adapter(fedsim.run(scenario, "out"), network, 1e-7)


@pytest.mark.slow
def test_three_sites_learn_the_preference_and_resume_exactly():
    write_rows("a.jsonl", [ROWS[0] | LOGPS])
    pd.DataFrame(ROWS[1:3]).to_csv("b.csv", index=False)
    scenario = tuning({"name": "repo", "reward": long_words, "samples": 8, "new_tokens": 4}, ROWS[3:], rounds=3)
    scenario |= {"partition": "site", "data": {"source": ["a.jsonl", "b.csv", "rows.jsonl"]}}
    scenario["data"]["test"] = write_rows("test.jsonl", ROWS)
    cells = (federation := federation_of(scenario)).partition.dataset.train.cells
    found = read_pairs(cells, federation.client.adapted.encoder, False)
    assert [pair.behaviour for pair in found] == [tuple(LOGPS.values()), None, None, None]
    metrics = assert_resumes(scenario).metrics
    assert metrics["ratio_accuracy"] >= 0.75 and metrics["kl"] != 0 and 0 <= metrics["reward"] <= 1


def test_a_run_completes_new_prompts_as_its_adapter_does_in_peft():
    run = fedsim.run(tuning("repo", ROWS, rounds=1), "out")
    found = fedsim.predict("out", write_rows("new.jsonl", [{"prompt": "say two"}]))
    written = in_peft(run).generate(torch.tensor([ids("say two")]), max_new_tokens=32, do_sample=False)[0, 2:]
    assert found["prediction"].tolist() == [" ".join(WORDS[token - 4] for token in written.tolist() if token > END)]


def test_every_layout_of_trl_gives_the_same_tokens():
    user, good, bad = (
        {"role": role, "content": text}
        for role, text in (("user", "say"), *zip(["assistant"] * 2, ["red", "cat dog"], strict=True))
    )
    layouts = [
        {"prompt": [user], "chosen": [good], "rejected": [bad]},
        {"prompt": [user], "chosen": "red", "rejected": "cat dog"},
        {"prompt": "say", "chosen": [user, good], "rejected": [user, bad]},
        {"prompt": json.dumps([user]), "chosen": [user, good], "rejected": [user, bad]},
        {"chosen": [user, good], "rejected": [user, bad]},
        {"prompt": "say", "chosen": "red", "rejected": "cat dog"},
    ]
    prompt, responses = (2, *ids("user say"), END, *ids(":"), 2, *ids("assistant")), ((4, END), (7, 8, END))
    assert [pair[:2] for pair in pairs_of(layouts, chat=True)] == [(prompt, responses)] * len(layouts)
    (implicit,) = pairs_of([{"chosen": "say one red", "rejected": "say one cat dog"}])
    assert implicit[:2] == (tuple(ids("say one")), responses)


def test_log_probabilities_are_cut_with_their_tokens_and_may_lack_the_end():
    long = {"chosen": "red " * 70, "chosen_logps": [-k / 100 for k in range(70)], "rejected_logps": [-1]}
    (pair,) = pairs_of([ROWS[0] | long])
    assert pair.is_cut and [len(each) for each in (pair.prompt, *pair.responses)] == [2, 62, 1]
    assert pair.behaviour == ([-k / 100 for k in range(62)], [-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (LOGPS | {"chosen_logps": [-1]}, "has 1 values, but this model reads the response as 3 tokens"),
        (LOGPS | {"chosen_logps": [0.2, 0.5, 0.9]}, "holds values that are not log-probabilities"),
        (LOGPS | {"chosen_logps": -3.5}, "is not a list of numbers"),
        ({"chosen_logps": LOGPS["chosen_logps"]}, "has no rejected_logps beside it"),
        ({"chosen_ids": [5, 4]}, "does not spell the chosen response"),
        ({"chosen_ids": [4, 10**6]}, "does not spell the chosen response"),
        ({"rejected": " "}, "is not a response"),
        ({"prompt": None}, "gives no prompt"),
        ({"chosen": [{"from": "gpt", "value": "red"}]}, "is not a dialogue"),
        ({"chosen": [{"role": "assistant", "content": "red"}]}, "one text and one dialogue"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(change, message):
    refusal = refusal_of(tuning("repo", [ROWS[1], ROWS[0] | change]))
    assert "rows.jsonl, line 2, column" in refusal and message in refusal


def test_it_needs_a_causal_model():
    assert "generation needs a language model" in refusal_of(tuning("repo", ROWS, model="mlp"))


def test_the_demonstration_pairs_carry_the_probabilities_that_they_were_drawn_with():
    rows = pairs(tiny_model("gpt2"), tokens=3)["train"]
    assert rows and all(long_words([row["chosen"]]) > long_words([row["rejected"]]) for row in rows)
    assert all(len(row["chosen_logps"]) == len(row["chosen_ids"]) == 3 for row in rows)
    assert long_words(["a seventh son, 123456", ""]) == [1 / 3, 0]
