"""A responder whose recovery steps are the names of functions."""

from collections.abc import Callable, Mapping

from fedsim import InputError
from fedsim.clients.language.air.evidence import Evidence, Tools
from fedsim.clients.language.chat import load_local
from fedsim.toolkit.options import brief, suggest

Routine = Callable[[Tools, Evidence], object]

_LEAST_COSINE = 0.5


class Routines:
    """A responder that carries out each recovery step with a function of yours.

    Args:
        routines: Functions of `(tools, evidence)`, by the text of the step.
        embedder: A sentence-embedding model. With one, a step that names no routine gets the closest in meaning.
    """

    def __init__(self, routines: Mapping[str, Routine], embedder: str | None = None) -> None:
        self._routines, self._embedder = routines, embedder

    def __call__(self, step: str, tools: Tools, evidence: Evidence) -> None:
        self._routines[self.find(step)](tools, evidence)

    def find(self, step: str) -> str:
        """The name of the routine for a step.

        Raises:
            InputError: If no routine fits.
        """
        if step in self._routines:
            return step
        if self._embedder and self._routines:
            cosine, name = max(zip(_cosines(self._embedder, step, list(self._routines)), self._routines, strict=True))
            if cosine >= _LEAST_COSINE:  # the nearest of unrelated routines would do harm of its own
                return name
        hint = suggest(step, self._routines) if self._routines else "Add one."
        raise InputError(f"no recovery routine fits the step {brief(step)}. {hint}")


def _cosines(embedder: str, text: str, others: list[str]) -> list[float]:
    import torch

    tokenizer, network = load_local(embedder, "AutoModel")
    inputs = tokenizer([text, *others], padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        sums = (network(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1)
    return torch.cosine_similarity(sums[:1], sums[1:]).tolist()
