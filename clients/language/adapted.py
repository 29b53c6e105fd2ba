"""A scenario's `pretrained` model as a causal language model, with its adapter and tokenizer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fedsim import Model, SettingError
from fedsim.clients.language.causal import Causal
from fedsim.toolkit.pretrained import PADDING, RESPONSE, Dialogue, Pretrained, TextEncoder


class Examples(NamedTuple):
    """Prompts and their responses, as token ids."""

    prompts: list[list[int]]
    responses: list[list[int]]

    def losses(self, causal: Causal) -> Tensor:
        """The mean cross-entropy of each response's tokens."""
        log_probs = causal.log_probs(self.prompts, self.responses)
        return -log_probs.sum(dim=1) / log_probs.new_tensor([len(ids) for ids in self.responses])


class Adapted:
    """Gives a client the scenario's pretrained model as a `Causal`, under any LoRA weights.

    Create one in the client's `setup`. The backbone loads on first use.

    Args:
        model: The client's `self.model`.
        rows_at_once: The most sequences in one forward pass.

    Attributes:
        pretrained: The `Pretrained` network.
        encoder: Its `TextEncoder`, which holds the tokenizer.

    Raises:
        SettingError: Unless the model is a pretrained causal language model with `tune: lora`.
    """

    def __init__(self, model: Model, rows_at_once: int = 32) -> None:
        network = model.pretrained
        if not isinstance(network, Pretrained) or not network.is_causal:
            raise SettingError(
                "model",
                "this client needs a causal language model. Write {name: pretrained, path: NAME}, and set data.task "
                "to generation.",
            )
        network.require_lora()
        assert isinstance(network.encoder, TextEncoder)
        self.pretrained, self.encoder, self.rows_at_once = network, network.encoder, rows_at_once

    def under(self, weights: Mapping[str, Tensor], dropout: bool = False) -> Causal:
        """The model with these adapter weights.

        Args:
            weights: The adapter's tensors, which receive gradients. `{}` gives the base model.
            dropout: Whether to apply the adapter's dropout.
        """
        pretrained = self.pretrained
        return Causal(
            pretrained.frozen_network(),
            lambda layout: pretrained.adapted(weights, layout.positions >= 0, dropout),
            self.rows_at_once,
        )

    def asking(self, prompts: Sequence[str]) -> list[list[int]]:
        """Tokenise each text as a user's turn, up to the start of the assistant's reply."""
        return self.dialogues([[{"role": "user", "content": prompt}] for prompt in prompts]).prompts

    def exchanges(self, prompts: Sequence[str], responses: Sequence[str]) -> Examples:
        """Tokenise prompts and responses as training rows: in the chat template, and cut to `max_tokens`."""
        return split_exchanges(self.encoder, prompts, responses)

    def dialogues(self, dialogues: Sequence[Dialogue]) -> Examples:
        """Tokenise dialogues, and split each into its prompt and its last response."""
        return split_dialogues(self.encoder, dialogues)


def split_exchanges(encoder: TextEncoder, prompts: Sequence[str], responses: Sequence[str]) -> Examples:
    turns = zip(prompts, responses, strict=True)
    dialogues = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in turns]
    return split_dialogues(encoder, dialogues)


def split_dialogues(encoder: TextEncoder, dialogues: Sequence[Dialogue]) -> Examples:
    """Tokenise dialogues, and split each into its prompt and its last response."""
    rows = encoder.encode_dialogues(dialogues) if dialogues else []
    starts = [len(row.ids) - row.marks.count(RESPONSE) for row in rows]
    return Examples(
        [row.ids[:start] for row, start in zip(rows, starts, strict=True)],
        [row.ids[start:] for row, start in zip(rows, starts, strict=True)],
    )


def examples_of(x: Tensor) -> Examples:
    """The prompts and the last responses of prepared rows."""
    return Examples(
        [ids[(ids != PADDING) & (marks != RESPONSE)].tolist() for ids, marks in x],
        [ids[marks == RESPONSE].tolist() for ids, marks in x],
    )
