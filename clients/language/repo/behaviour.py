"""The log-probabilities of responses under the model that wrote them."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedsim import SettingError
from fedsim.clients.language.causal import Causal
from fedsim.clients.language.prompts import Text, prompt_ids
from fedsim.toolkit.pretrained import CAUSAL, Design, ModelSource, TextEncoder


def causal_encoder(source: ModelSource) -> TextEncoder:
    """Load a causal model's tokenizer without its weights, so that all input can be checked first."""
    Design(source, CAUSAL, None, None, torch.float32, None, "cpu").anatomy()  # it refuses any other kind of model
    return TextEncoder(source, None)


class Writer:
    """Scores responses in the tokens of `trained`, the model that is to learn from them."""

    def __init__(self, source: ModelSource, trained: TextEncoder, device: torch.device) -> None:
        self._source, self._trained, self._device, self._encoder = source, trained, device, causal_encoder(source)
        if self._encoder.processor.get_vocab() != trained.processor.get_vocab():
            raise SettingError(
                "model.path",
                f"{source.path} has other tokens than {trained.source.path}, and RePO compares the two token by token. "
                "Name a writer with the same tokenizer, or train on the pairs as they are, which is RePO_det.",
            )

    @torch.no_grad()
    def log_probs(self, prompt: Text, response: Sequence[int], chat: bool, temperature: float) -> Tensor:
        """The writer reads the prompt in its own chat template, and ends the response with its own end token.

        A response beyond the writer's length is scored in stretches, each after as much as fits before it.
        """
        encoder, ids = self._encoder, list(response)
        end = encoder.chat.end if chat or not isinstance(prompt, str) else encoder.processor.eos_token_id
        if end is not None and ids[-1] in self._trained.ends:
            ids[-1] = end
        start = prompt_ids(encoder, prompt, chat)
        size = max(encoder.limit - len(start), encoder.limit // 2)
        stretches = {first: ids[first : first + size] for first in range(0, len(ids), size)}
        befores = [encoder.shortened(start + ids[:first], encoder.limit - len(own)) for first, own in stretches.items()]
        scores = self._causal.log_probs(befores, list(stretches.values()), temperature)
        return scores.flatten()[: len(ids)]

    @cached_property
    def _causal(self) -> Causal:
        from transformers import AutoModelForCausalLM

        network = self._source.read(AutoModelForCausalLM, "weights", config=self._source.config(), dtype=torch.float32)
        return Causal(network.to(self._device).eval(), rows_at_once=1)
