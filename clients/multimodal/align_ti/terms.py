"""The four terms of the loss. Their structure is the paper's; we have not seen its equations, so these are ours."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import kl_div, pad

from fedsim.clients.multimodal.align_ti.attention import watching
from fedsim.clients.multimodal.align_ti.transitions import Candidates, draw, gather, ribbon
from fedsim.clients.multimodal.feeding import Lines, answer_losses, row_means, scores_at

TERMS = ("ce", "kd", "iva", "tpa")


def divergence(teacher: Tensor, student: Tensor, temperature: float = 1.0) -> Tensor:
    """KL(teacher ‖ student) at each position, times the squared temperature to keep the gradient's scale.

    Two models of one tokenizer may pad their vocabularies differently, so the scores are cut to the shorter.
    """
    words = min(teacher.shape[1], student.shape[1])
    tempered = (
        logits[:, :words] if temperature == 1 else logits[:, :words] / temperature for logits in (teacher, student)
    )
    taught, learned = (logits.log_softmax(dim=1) for logits in tempered)
    return temperature**2 * kl_div(learned, taught.detach(), reduction="none", log_target=True).sum(dim=1).clamp(min=0)


def distillation_terms(
    teacher: Any,
    student: Any,
    lines: Lines,
    rng: np.random.Generator,
    *,
    wanted: Collection[str] = TERMS,
    layer: int | None = None,
    candidates: int = 4,
    top_p: float = 0.9,
    ends: Collection[int] = (),
    temperature: float = 1.0,
) -> dict[str, Tensor]:
    """Compute the loss terms of Align-TI (Chen et al. 2026, arXiv:2602.09483).

    This takes one pass of the teacher, and at most two of the student. The terms are:

    - `ce`: the mean cross-entropy of the answer's tokens.
    - `kd`: the mean KL divergence from the teacher at those tokens.
    - `iva`: the divergence at the visual tokens, weighted by the teacher's attention.
    - `tpa`: the mean divergence after tokens that the student samples in place of each answer token.

    Args:
        teacher: A causal model from transformers or, with images, a `Fed`.
        student: The model to train, in the same form.
        lines: The prompts and answers.
        rng: The generator that samples TPA's candidates.
        wanted: The names of the terms to compute.
        layer: The teacher's layer whose attention weights `iva`. With None, the weights are uniform.
        candidates: The number of TPA's samples for each answer token.
        top_p: The probability mass of the nucleus that they are sampled from.
        ends: The tokens that end an answer. They are dropped from the candidates.
        temperature: The softmax temperature of the three distillation terms.

    Returns:
        Each wanted term by name, with one value per row.
    """
    none = lines.ids[:, :0]
    drawn = Candidates(none, none, none)
    if "tpa" in wanted:
        with torch.no_grad():
            words = teacher.get_output_embeddings().weight.shape[0]
            logits = scores_at(student, lines.inputs, lines.is_answering)[:, :words]
            drawn = gather(lines, draw(logits, candidates, top_p, rng), ends)
    extra = drawn.ids.shape[1]
    is_answering, is_visual = pad(lines.is_answering, (0, extra)), pad((lines.ids < 0) & ("iva" in wanted), (0, extra))
    counts = pad(drawn.counts, (lines.ids.shape[1], 0))
    is_read = is_answering | is_visual | (counts > 0)

    def scores(network: Any) -> Tensor:
        dtype = network.get_output_embeddings().weight.dtype
        return scores_at(network, ribbon(lines.ids, drawn.ids, drawn.places, dtype) if extra else lines.inputs, is_read)

    learned = scores(student)
    terms = {"ce": answer_losses(learned[is_answering[is_read]], lines)}
    if set(wanted) - {"ce"}:
        layers = [layer] if layer is not None and is_visual.any() else []
        with torch.no_grad(), watching(teacher, lines, layers) as attention:
            taught = scores(teacher)
        gaps = divergence(taught, learned, temperature)
        weights = {"kd": is_answering, "iva": pad(attention[0], (0, extra)) if attention else is_visual, "tpa": counts}
        terms |= {name: row_means(gaps, is_read, own[is_read]) for name, own in weights.items()}
    return {name: terms[name] for name in wanted}
