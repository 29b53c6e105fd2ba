from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import fedsim
from fedsim.clients.language.causal import Causal, mask_of
from fedsim.clients.language.ps_ppo import (
    draw_cutoffs,
    gradient_size,
    keep_probabilities,
    prefix_loss,
    reward_uncertainty,
)
from fedsim.clients.language.ps_ppo.cutoffs import exponential_law, fixed_prefix
from fedsim.clients.language.ps_ppo.trace import Trace
from fedsim.common.randomness import stream

from support import refusal_of
from tiny_language import assert_resumes, assert_same_adapter, in_peft, plain_log_probs, tuning
from tiny_models import tiny_model

ROWS = [{"prompt": text, "wanted": "red"} for text in ("say one", "say two again", "three")]
IMPORTANCE = st.lists(st.floats(0, 100), min_size=2, max_size=30)


def even_start(completion_ids):
    return [ids[0] % 2 == 0 for ids in completion_ids]


def scenario_with(rows=ROWS, **client):
    usual = {"name": "ps-ppo", "reward": even_start, "rollouts": 6, "new_tokens": 6, "budget": 3, "may_end": False}
    return tuning(usual | client, rows)


@pytest.fixture(scope="module")
def network():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model("gpt2"), dtype=torch.float64).eval()


def test_the_worked_laws():
    # After the first, (1, 7, 1) pools to (4, 4, 1), whose roots are (2, 2, 1). Unpinned, the roots are (4, 2, 2, 1).
    assert keep_probabilities([16, 1, 7, 1], 2) == pytest.approx([1, 0.4, 0.4, 0.2])
    assert keep_probabilities([16, 1, 7, 1], 3) == pytest.approx([1, 0.8, 0.8, 0.4])
    assert keep_probabilities([16, 1, 7, 1], 2, pin_first=False) == pytest.approx(np.array([8, 4, 4, 2]) / 9)
    assert exponential_law(3, 1.75) == pytest.approx([1, 0.5, 0.25])
    assert fixed_prefix(4, 2).tolist() == [1, 1, 0, 0]
    with pytest.raises(ValueError, match=r"under the 1\.06 tokens"):
        keep_probabilities([16, 1, 7, 1], 1.05)


@settings(max_examples=40)
@given(IMPORTANCE, st.floats(0, 1.2))
def test_a_law_never_rises_and_spends_its_budget(importance, share):
    length = len(importance)
    budget = 1 + (length - 1) * (0.02 + share)
    for law in (keep_probabilities(importance, budget), exponential_law(length, budget)):
        assert law[0] == 1 and (np.diff(law) <= 0).all() and law[-1] > 0
        assert law.sum() == pytest.approx(min(budget, length), abs=1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_no_feasible_law_has_less_variance(seed):
    importance, budget = np.random.default_rng(seed).exponential(size=7) ** 3, 1.5 + seed
    limits = [{"type": "eq", "fun": lambda law: law.sum() - budget}, {"type": "ineq", "fun": lambda law: -np.diff(law)}]
    start, bounds = exponential_law(7, budget).clip(0.02), [(1, 1)] + [(0.02, 1)] * 6
    found = minimize(lambda law: np.log((importance / law).sum()), start, bounds=bounds, constraints=limits, tol=1e-12)
    assert np.log((importance / keep_probabilities(importance, budget)).sum()) == pytest.approx(found.fun, abs=1e-7)


def test_cutoffs_follow_the_law():
    cutoffs = draw_cutoffs(np.array([1, 0.4, 0.4, 0.2]), 20_000, np.random.default_rng(0))
    assert np.bincount(cutoffs) / 20_000 == pytest.approx([0, 0.6, 0, 0.2, 0.2], abs=0.01)


@pytest.mark.parametrize("drift", [0.0, 0.3], ids=["on policy", "clipped"])
def test_the_mean_gradient_over_all_cutoffs_is_the_full_one(network, drift):
    prompts, completions, rewards = [[4, 5]] * 2, [[6, 7, 8, 9], [10, 11, 3]], torch.tensor([1.0, 0.0])
    causal, parameters = Causal(network), list(network.parameters())
    old = causal.log_probs(prompts, completions).detach() + drift * torch.tensor([[1, -1, 0.1, -1], [-1, 1, 1, 0]])

    def flat_gradient(loss):
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, parameters)])

    def error(law):
        chances, mean = law - np.r_[law[1:], 0], 0
        for cutoffs in product(np.flatnonzero(chances) + 1, repeat=2):
            prefixes = [ids[:cutoff] for ids, cutoff in zip(completions, cutoffs, strict=True)]
            new = causal.log_probs(prompts, prefixes)
            loss = prefix_loss(new, old[:, : new.shape[1]], mask_of(prefixes), rewards, law)
            mean = mean + chances[np.array(cutoffs) - 1].prod() * flat_gradient(loss)
        return (mean - full).norm() / full.norm()

    ratios = [(plain_log_probs(network, [4, 5], ids) - old[k, : len(ids)]).exp() for k, ids in enumerate(completions)]
    full = flat_gradient(-(0.5 * ratios[0].clamp(max=1.1).sum() - 0.5 * ratios[1].clamp(min=0.9).sum()) / 2)
    assert error(keep_probabilities([16, 9, 4, 1], 2.2)) <= 1e-8
    assert error(keep_probabilities([16, 9, 4, 1], 4)) <= 1e-8
    assert error(fixed_prefix(4, 2)) > 0.1


def test_gradient_size_is_autograds():
    generator = torch.Generator().manual_seed(0)
    matrix, hidden = torch.randn(7, 5, generator=generator).requires_grad_(), torch.randn(5, generator=generator)
    probabilities = (matrix @ hidden).softmax(dim=0)
    (gradient,) = torch.autograd.grad(probabilities[3].log(), matrix)
    torch.testing.assert_close(gradient_size(hidden, probabilities, torch.tensor(3)), gradient.square().sum())


def test_reward_uncertainty_by_hand():
    tokens = torch.tensor([[[0, 1], [0, 1], [0, 1]], [[1, 0], [1, 2], [0, 1]], [[0, 1], [2, 0], [0, 0]]])
    chances = torch.tensor([[[3.0, 1], [3, 1], [1, 1]], [[1, 3], [1, 1], [1, 1]], [[3, 1], [1, 1], [0, 0]]]) / 5
    is_running = torch.tensor([[True] * 3, [True] * 3, [True, True, False]])
    # First: all alike, so min(1/3, 2/3). Second: the success has (3/4, 1/4, 0) and the failures (1/2, 1/2, 1) in all,
    # which overlap by (1/2 + 1/4) / 3. Third: one success and one failure run on, alike.
    found = reward_uncertainty(tokens, chances, is_running, torch.tensor([True, False, False]))
    assert found.tolist() == pytest.approx([1 / 3, 1 / 4, 1 / 2])


def test_the_trace_of_generation_is_that_of_a_second_pass(network):
    trace, is_success = Trace(5, 4), torch.tensor([True, False, False, True, False])
    written = Causal(network).generate([[4, 5]], 4, rng=np.random.default_rng(0), copies=5, watch=trace)
    ids = torch.tensor([[4, 5, *each.ids] for each in written])
    with torch.no_grad():
        outputs = network(ids[:, :-1], output_hidden_states=True)
    chances = outputs.logits[:, 1:].softmax(dim=2)
    best = chances.topk(16)
    uncertainty = reward_uncertainty(best.indices, best.values, torch.ones(5, 4, dtype=bool), is_success)
    assert uncertainty[0] == pytest.approx(0.4) and (uncertainty >= 0).all() and (uncertainty <= 0.4 + 1e-12).all()
    sizes = gradient_size(outputs.hidden_states[-1][:, 1:], chances, ids[:, 2:]).mean(dim=0)
    torch.testing.assert_close(trace.importance(slice(0, 5), is_success), sizes * uncertainty)


@pytest.mark.slow
def test_one_client_with_the_whole_budget_is_a_plain_policy_gradient_in_peft():
    scenario = scenario_with(ROWS[:1], budget=6, may_end=True, temperature=1.5)
    network = in_peft(fedsim.run(scenario, "start", overrides={"train.lr": 0, "rounds": 1}), trainable=True)
    optimizer = torch.optim.Adam([tensor for tensor in network.parameters() if tensor.requires_grad], 0.02)
    for round in (1, 2):
        rng = stream(0, "rollouts", "0", round)
        written = [
            each.ids for each in Causal(network).generate([[15, 10]], 6, [3], rng=rng, temperature=1.5, copies=6)
        ]
        rewards = np.array(even_start(written), float)
        optimizer.zero_grad()
        for ids, advantage in zip(written, rewards - rewards.mean(), strict=True):
            (-advantage * plain_log_probs(network, [15, 10], ids, 1.5).sum() / 6).backward()
        optimizer.step()
    assert_same_adapter(fedsim.run(scenario, "out"), network, 1e-7)


def test_the_model_sees_only_the_prompt_and_the_prefix(monkeypatch):
    widths, plain = [], Causal._pass

    def watched(self, ids, *arguments, **options):
        widths.extend([ids.shape[1]] * torch.is_grad_enabled())
        return plain(self, ids, *arguments, **options)

    monkeypatch.setattr(Causal, "_pass", watched)
    metrics = fedsim.run(scenario_with(ROWS[:1], law="fixed") | {"rounds": 1}, "out").metrics
    assert any(b"of the activations of a full one" in path.read_bytes() for path in Path("out").glob("*.json"))
    # Two tokens of prompt, and all but the last of 3; then the same for the 6 that the saving is measured against.
    assert widths == [4, 7]
    assert metrics["token_share"] == 0.5 and 0.4 < metrics["memory_share"] < 0.7 and metrics["time_share"] > 0


@pytest.mark.slow
def test_three_clients_with_their_own_budgets_raise_the_reward_and_resume_exactly():
    scenario = scenario_with(budgets={"0": 6, "1": 1.2}, refresh=2, samples=96, sample_tokens=1)
    scenario |= {"partition": {"clients": 3}, "train": {"optimizer": "adam", "lr": 0.05, "steps": 3}}
    scenario["data"]["test"] = "rows.jsonl"
    before = fedsim.run(scenario, overrides={"train": {"lr": 0, "steps": 1}, "rounds": 1}).metrics["reward"]
    run = assert_resumes(scenario)
    shares = run.clients["token_share"].tolist()
    assert shares[0] == 1 and shares[1] < 0.3 < shares[2] < 0.7
    assert run.metrics["reward"] > before + 0.1


def test_a_reward_gets_the_rows_columns_and_equal_rewards_change_nothing():
    calls = []

    def reward(prompts, completions, **columns):
        calls.append((prompts, completions, columns))
        return [0.3] * len(completions)

    dialogue = [{"role": "user", "content": "say"}]
    run = fedsim.run(scenario_with([{"prompt": dialogue, "wanted": 7}], reward=reward, rollouts=2) | {"rounds": 1})
    ((prompts, completions, columns),) = calls
    assert prompts == [dialogue] * 2 and [turns[0]["role"] for turns in completions] == ["assistant"] * 2
    assert columns.keys() == {"completion_ids", "wanted"} and columns["wanted"] == [7, 7]
    assert run.metrics["used_groups"] == 0 and not any(t.any() for n, t in run.weights.items() if n.endswith("B"))


def test_a_continuous_reward_from_a_file_trains_and_the_file_counts_as_code():
    Path("mine.py").write_text("def length(completions):\n    return [len(text) / 10 for text in completions]\n")
    scenario = scenario_with(reward="./mine.py:length") | {"rounds": 1}
    assert fedsim.run(scenario, "out").metrics["used_groups"] == 1
    Path("mine.py").write_text("def length(completions):\n    return [0 for text in completions]\n")
    with pytest.raises(fedsim.InputError, match=r"mine\.py"):
        fedsim.run(scenario, "out", resume=True, overrides={"rounds": 2})


@pytest.mark.parametrize("result", [[1.0], [float("nan")] * 6, None, ["1"] * 6])
def test_a_bad_reward_ends_the_run_with_its_cause(result):
    with pytest.raises(fedsim.RunError, match=r"for 6 completions\. Return a finite number for each"):
        fedsim.run(scenario_with(ROWS[:1], reward=lambda completions: result))


@pytest.mark.parametrize(
    ("client", "message"),
    [
        ({"reward": "length"}, "client.reward: it is 'length'. Name a function"),
        ({"reward": None}, "client.reward: it is empty. Name a function"),
        ({"reward": lambda completions, answer: 0}, "from: prompts, completions, completion_ids, wanted"),
        ({"budget": 1.05}, "client.floor alone keeps 1.1 of 6 tokens"),
        ({"new_tokens": 64}, "leaves no room for a prompt"),
    ],
)
def test_bad_options_are_refused(client, message):
    assert message in refusal_of(scenario_with(**client))
