"""Log-probabilities, generation and hidden states of a causal language model, on lists of token ids."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

Ids = Sequence[int]
_PADDING_WORTH_A_PASS = 48


class Layout(NamedTuple):
    """Which sequences and tokens are in one forward pass."""

    rows: Tensor
    """For each row of the batch, its index in the caller's list."""
    positions: Tensor
    """(rows, tokens): each token's position in its sequence, or -1 for padding."""


class Step(NamedTuple):
    """One step of generation, for each completion that has not ended."""

    rows: Tensor
    number: int
    hidden: Tensor
    """The input of the output layer."""
    probabilities: Tensor
    """The distribution that `tokens` were drawn from."""
    tokens: Tensor


class Completion(NamedTuple):
    ids: list[int]
    """The tokens, including the end token if one was generated."""
    log_probs: list[float]
    """Each token's log-probability under the sampling distribution, after temperature and bans."""


@dataclass(frozen=True)
class Causal:
    """Runs any causal language model of transformers or peft on lists of token ids.

    Logits are computed only at the positions that are needed. Sequences of similar length are batched together, and
    results come back in the caller's order. The network's training mode is left unchanged.

    Args:
        network: The model.
        around: Returns a context manager that is entered for each forward pass, given the pass's `Layout`.
        rows_at_once: The most sequences in one forward pass.
    """

    network: Any
    around: Callable[[Layout], AbstractContextManager[Any]] = nullcontext
    rows_at_once: int = 32

    def log_probs(
        self, prompts: Sequence[Ids], completions: Sequence[Ids], temperature: float = 1.0, banned: Collection[int] = ()
    ) -> Tensor:
        """The log-probability of each token of each completion, with gradients.

        Args:
            prompts: The token ids of each prompt. None may be empty.
            completions: The token ids that follow each prompt.
            temperature: What the logits are divided by.
            banned: Tokens whose probability is set to zero.

        Returns:
            A tensor of shape (rows, longest completion), padded with zeros.
        """
        # The last token predicts nothing, so it need not go in.
        inputs = [[*prompt, *completion[:-1]] for prompt, completion in zip(prompts, completions, strict=True)]
        found: dict[int, Tensor] = {}
        for rows in self._groups(inputs, prompts):
            ids, positions = self._padded([inputs[row] for row in rows])
            lengths = [len(completions[row]) for row in rows]
            first = positions.new_tensor([len(prompts[row]) - 1 for row in rows])[:, None]
            is_read = (positions >= first) & (positions < first + first.new_tensor(lengths)[:, None])
            logits, _, _ = self._pass(ids, Layout(torch.tensor(rows), positions), positions >= 0, is_read)
            logits = _tempered(logits, temperature, banned)
            targets = ids.new_tensor([token for row in rows for token in completions[row]])
            found |= zip(rows, (-cross_entropy(logits, targets, reduction="none")).cpu().split(lengths), strict=True)
        return pad_sequence([found[row] for row in range(len(inputs))], batch_first=True)

    def next_logits(self, prompts: Sequence[Ids]) -> Tensor:
        """The logits of the token after each prompt, with shape (rows, vocabulary)."""
        found: dict[int, Tensor] = {}
        for rows in self._groups(prompts, prompts):
            ids, positions = self._padded([prompts[row] for row in rows])
            is_last = positions == positions.amax(dim=1, keepdim=True)
            logits, _, _ = self._pass(ids, Layout(torch.tensor(rows), positions), positions >= 0, is_last)
            found |= zip(rows, logits.cpu(), strict=True)
        return torch.stack([found[row] for row in range(len(prompts))])

    def hidden(self, sequences: Sequence[Ids], layer: int = -1) -> list[Tensor]:
        """The hidden states of each sequence.

        Args:
            sequences: The token ids of each sequence.
            layer: 0 is the embedding, and -1 is the input of the output layer.

        Returns:
            One tensor of shape (tokens, width) per sequence.
        """
        found: dict[int, Tensor] = {}
        for rows in self._groups(sequences, sequences):
            ids, positions = self._padded([sequences[row] for row in rows])
            layout, is_real = Layout(torch.tensor(rows), positions), positions >= 0
            _, _, outputs = self._pass(ids, layout, is_real, torch.zeros_like(is_real), output_hidden_states=True)
            states = _widened(outputs.hidden_states[layer]).cpu()
            found |= {row: own[: len(sequences[row])] for row, own in zip(rows, states, strict=True)}
        return [found[row] for row in range(len(sequences))]

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Ids],
        max_tokens: int,
        ends: Collection[int] = (),
        *,
        rng: np.random.Generator | None = None,
        temperature: float = 1.0,
        copies: int = 1,
        banned: Collection[int] = (),
        watch: Callable[[Step], None] | None = None,
    ) -> list[Completion]:
        """Complete each prompt, greedily or by sampling.

        Each row has its own random draws, so a completion does not depend on the other rows of its batch.

        Args:
            prompts: The token ids of each prompt.
            max_tokens: The most tokens in a completion.
            ends: The tokens that end a completion.
            rng: The generator to sample with. Without one, decoding is greedy.
            temperature: What the logits are divided by.
            copies: Completions per prompt. They are consecutive in the result and in `Step.rows`.
            banned: Tokens that are never generated.
            watch: Called with a `Step` after each token.

        Returns:
            The completions, each with its `ids` and `log_probs`.
        """
        total = len(prompts) * copies
        draws = None if rng is None else torch.from_numpy(rng.random((total, max_tokens)))
        written = [Completion([], []) for _ in range(total)]
        stops = torch.tensor(list(ends), dtype=torch.int64)
        for group in self._groups(prompts, prompts, max(self.rows_at_once // copies, 1)):
            ids, positions = self._padded([prompts[row] for row in group], side="left")
            seen, rows = positions >= 0, torch.tensor(group)
            is_last = positions == positions[:, -1:]
            logits, hidden, outputs = self._pass(ids, Layout(rows, positions), seen, is_last, use_cache=True)
            name = "cache" if "cache" in outputs else "past_key_values"  # transformers 5 knows it by either
            cache, lines = outputs[name], torch.arange(len(group)).repeat_interleave(copies)
            logits, hidden = logits[lines], hidden[lines]
            rows = rows[lines] * copies + torch.arange(copies).repeat(len(group))
            for number in range(max_tokens):
                logits = _tempered(logits, temperature, banned)
                probabilities = logits.softmax(dim=1)
                tokens = logits.argmax(dim=1) if draws is None else _drawn(probabilities, draws[rows, number])
                chances = probabilities.gather(1, tokens[:, None])[:, 0].log()
                for row, token, chance in zip(rows.tolist(), tokens.tolist(), chances.tolist(), strict=True):
                    written[row].ids.append(token)
                    written[row].log_probs.append(chance)
                if watch:
                    watch(Step(rows, number, hidden, probabilities, tokens))
                goes_on = ~torch.isin(tokens.cpu(), stops)
                if number == max_tokens - 1 or not goes_on.any():
                    break
                rows, lines = rows[goes_on], lines[goes_on]
                if not torch.equal(lines, torch.arange(len(seen))):
                    cache.reorder_cache(lines.to(seen.device))
                positions, now = positions[lines, -1:] + 1, seen.new_ones(len(lines), 1)
                seen, layout = torch.cat([seen[lines], now], dim=1), Layout(rows // copies, positions)
                logits, hidden, _ = self._pass(
                    tokens[goes_on, None], layout, seen, now, use_cache=True, **{name: cache}
                )
                lines = torch.arange(len(rows))
        return written

    def _groups(self, sequences: Sequence[Ids], prompts: Sequence[Ids], size: int | None = None) -> list[list[int]]:
        """Batch rows by length. With a `size`, batches are filled, as a generation step has a fixed cost."""
        if not all(map(len, prompts)):
            raise ValueError("a prompt has no tokens, so nothing predicts what follows it")
        groups: list[list[int]] = []
        tokens = 0
        for row in sorted(range(len(sequences)), key=lambda row: len(sequences[row])):
            length, rows = len(sequences[row]), len(groups[-1]) if groups else 0
            is_wasteful = rows * length - tokens > max(_PADDING_WORTH_A_PASS, tokens / 4)
            if not groups or rows == (size or self.rows_at_once) or (is_wasteful and not size):
                groups.append([])
                tokens = 0
            groups[-1].append(row)
            tokens += length
        return groups

    def _padded(self, sequences: Sequence[Ids], side: str = "right") -> tuple[Tensor, Tensor]:
        ids = pad_sequence([torch.tensor(own) for own in sequences], True, 0, side)
        positions = pad_sequence([torch.arange(len(own)) for own in sequences], True, -1, side)
        return ids.to(self.network.device), positions.to(self.network.device)

    def _pass(
        self, ids: Tensor, layout: Layout, seen: Tensor, is_read: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor, Any]:
        """Run the network, and return the logits and last hidden states where `is_read`, and its raw output."""
        inputs = {"input_ids": ids, "attention_mask": seen.long(), "position_ids": layout.positions.clamp(min=0)}
        with self.around(layout), reading(self.network.get_output_embeddings(), is_read) as hidden:
            outputs = self.network(**inputs, **{"use_cache": False} | options)
        return _widened(outputs.logits[0]), _widened(hidden[0]), outputs


def mask_of(completions: Sequence[Ids]) -> Tensor:
    """True where `log_probs` holds a token."""
    lengths = torch.tensor([len(completion) for completion in completions])
    return torch.arange(int(lengths.max())) < lengths[:, None]


@contextmanager
def reading(head: torch.nn.Module, is_read: Tensor) -> Iterator[list[Tensor]]:
    """Pass only the positions in `is_read` to the output layer. The model's own processing of logits still runs."""
    thread, hidden = threading.get_ident(), []

    def narrow(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if threading.get_ident() != thread:  # threads share a network
            return None
        hidden.append(inputs[0][is_read])
        return (hidden[0][None],)

    with head.register_forward_pre_hook(narrow):
        yield hidden


def _tempered(logits: Tensor, temperature: float, banned: Collection[int]) -> Tensor:
    if banned:
        logits = logits.index_fill(1, torch.tensor(list(banned), device=logits.device), -torch.inf)
    return logits if temperature == 1 else logits / temperature


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _drawn(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Sample by inverting the cumulative distribution, which takes one uniform number per token."""
    cumulative = probabilities.cumsum(dim=1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms.to(cumulative)[:, None] * cumulative[:, -1:], right=True)[:, 0]
