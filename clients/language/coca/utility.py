"""Whether a model that was taught a policy can still do ordinary tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch

from fedsim import Weights
from fedsim.clients.language.adapted import Adapted
from fedsim.clients.language.coca.rewriting import Format, split_at_response
from fedsim.clients.language.judging import Judge, words
from fedsim.clients.language.prompts import plain_ids
from fedsim.toolkit.pretrained import Dialogue


def holds_answer(response: str, reference: str) -> bool:
    """Whether the response contains the reference's last line, word for word. GSM8K's is `#### 72`."""
    said, wanted = words(response), words(reference.strip().rpartition("\n")[2])
    return bool(wanted) and any(said[start : start + len(wanted)] == wanted for start in range(len(said)))


@dataclass(frozen=True)
class Utility:
    adapted: Adapted
    tasks: Sequence[Dialogue]
    """Each ends with its reference response."""
    judge: Judge
    max_new_tokens: int

    @torch.no_grad()
    def metrics(self, weights: Weights, format: Format | None) -> dict[str, float]:
        """The utility metrics. With a `format`, each reference's loss is taken after the model's own reasoning."""
        encoder, causal = self.adapted.encoder, self.adapted.under(weights)
        prompts = self.adapted.dialogues(self.tasks).prompts
        references = [turns[-1]["content"] for turns in self.tasks]
        written = causal.generate(prompts, self.max_new_tokens, self.adapted.pretrained.ends())
        losses, responses = [], []
        for prompt, completion, reference in zip(prompts, written, references, strict=True):
            output = encoder.decode(completion.ids)
            reasoning, response = split_at_response(output, format) if format else ("", output)
            responses.append(response)
            opening = reasoning.rstrip(" ")  # a space belongs to the token after it
            context = prompt + plain_ids(encoder, opening)
            scored = plain_ids(encoder, reasoning[len(opening) :] + reference)[: encoder.max_tokens - len(prompt)]
            losses.append(-float(causal.log_probs([context[len(scored) - encoder.limit :]], [scored]).mean()))
        return {
            "utility_loss": fmean(losses),
            "utility_accuracy": fmean(map(holds_answer, responses, references)),
            "utility_declined": fmean(self.judge(response) == "declined" for response in responses),
        }
