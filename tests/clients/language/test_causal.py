from contextlib import contextmanager

import numpy as np
import pytest
import torch

from fedsim.clients.language.causal import Causal, mask_of

from tiny_language import plain_log_probs
from tiny_models import tiny_model

PROMPTS = [[4, 5, 6, 7, 8], [9], [10, 4, 12]]
COMPLETIONS = [[7, 7], [5, 6, 11, 3], [9]]


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def network(request):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_model(request.param), dtype=torch.float64).eval()


def test_log_probs_are_those_of_each_row_alone(network):
    found = Causal(network, rows_at_once=2).log_probs(PROMPTS, COMPLETIONS)
    mask = mask_of(COMPLETIONS)
    expected = torch.cat([plain_log_probs(network, *row) for row in zip(PROMPTS, COMPLETIONS, strict=True)])
    torch.testing.assert_close(found[mask], expected)
    assert not found[~mask].any()


def test_next_logits_and_hidden_states_are_those_of_each_row_alone(network):
    causal = Causal(network)
    for prompt, logits, hidden in zip(PROMPTS, causal.next_logits(PROMPTS), causal.hidden(PROMPTS, 1), strict=True):
        plain = network(torch.tensor([prompt]), output_hidden_states=True)
        torch.testing.assert_close(logits, plain.logits[0, -1])
        torch.testing.assert_close(hidden, plain.hidden_states[1][0])


def test_greedy_completions_are_those_of_transformers(network):
    for prompt, written in zip(PROMPTS, Causal(network).generate(PROMPTS, 9, ends=[3, 14]), strict=True):
        plain = network.generate(
            torch.tensor([prompt]), max_new_tokens=9, do_sample=False, eos_token_id=[3, 14], pad_token_id=0
        )
        assert written.ids == plain[0, len(prompt) :].tolist()


def test_samples_do_not_depend_on_the_batch_and_carry_their_probabilities(network):
    together, apart = (
        Causal(network, rows_at_once=rows).generate(
            PROMPTS, 8, ends=[3, 4, 5], rng=np.random.default_rng(0), temperature=1.3, copies=3
        )
        for rows in (32, 1)
    )
    assert [each.ids for each in together] == [each.ids for each in apart]
    assert len({len(each.ids) for each in together}) > 2
    for row, each in enumerate(together):
        expected = plain_log_probs(network, PROMPTS[row // 3], each.ids, 1.3)
        assert each.log_probs == pytest.approx(expected.tolist(), abs=1e-6)


def test_samples_follow_the_distribution_without_the_banned_tokens(network):
    causal = Causal(network)
    written = causal.generate(PROMPTS[:1], 1, rng=np.random.default_rng(0), copies=4000, banned=[0, 7])
    expected = causal.next_logits(PROMPTS[:1])[0].index_fill(0, torch.tensor([0, 7]), -torch.inf).softmax(dim=0)
    shares = torch.tensor([each.ids[0] for each in written]).bincount(minlength=len(expected)) / 4000
    assert (shares - expected).abs().max() < 0.025 and shares[0] == shares[7] == 0


def test_each_pass_says_where_its_tokens_stand(network):
    layouts = []

    @contextmanager
    def around(layout):
        layouts.append((layout.rows.tolist(), layout.positions.tolist()))
        yield

    Causal(network, around).generate([[4, 5, 6], [7]], 2)
    assert layouts == [([1, 0], [[-1, -1, 0], [0, 1, 2]]), ([1, 0], [[1], [3]])]


def test_an_empty_prompt_is_refused(network):
    with pytest.raises(ValueError, match="a prompt has no tokens"):
        Causal(network).log_probs([[]], [[4]])


def test_rows_of_unlike_length_go_through_apart(network):
    shapes = []

    @contextmanager
    def around(layout):
        shapes.append(tuple(layout.positions.shape))
        yield

    Causal(network, around).log_probs([[4]] * 4, [[5] * 50, [5] * 2, [5] * 3, [5] * 48])
    assert shapes == [(2, 3), (2, 50)]
