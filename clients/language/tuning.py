"""What the clients that tune a causal model's adapter have in common."""

import logging
from copy import copy
from typing import Any

import torch

from fedsim import Client, Rows, Weights, Written
from fedsim.clients.language.adapted import Adapted
from fedsim.clients.language.prompts import prompt_ids, read_prompts
from fedsim.toolkit.tensors import tensors_sha256

logger = logging.getLogger("fedsim")

_SCORES_KEPT = 4


class TuningClient(Client):
    default_model = "pretrained"
    stands_alone = True
    adapted: Adapted
    chat = False
    """Whether a prompt of plain text goes through the chat template."""

    def defaults(self) -> dict[str, Any]:
        return {"data.task": "generation", "train.keep_optimizer": True}

    def setup(self) -> None:
        self.adapted = Adapted(self.model, self.train.micro_batch or 32)
        self._scores: dict[tuple[str, ...], dict[str, float]] = {}

    def predict_written(self, weights: Weights, cells: Written) -> dict[str, Any]:
        """Each prompt's greedy completion, as for any causal model."""
        encoder = self.adapted.encoder
        room = encoder.max_tokens // 2
        prompts = [encoder.shortened(prompt_ids(encoder, each, self.chat), room) for each in read_prompts(cells)]
        written = self.adapted.under(weights).generate(prompts, room, self.adapted.pretrained.ends())
        return {"prediction": [encoder.decode(each.ids) for each in written]}

    def compute_metrics(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """Compute what `score` returns. There is at least one row."""
        raise NotImplementedError

    @torch.no_grad()
    def score(self, weights: Weights, rows: Rows) -> dict[str, float]:
        """Evaluate, with a small cache, because a single client's test rows are those that the server has just used."""
        if not len(rows):
            return {}
        written = rows.cells.fingerprint(self.as_written) if self.as_written else ""
        key = tensors_sha256(weights), tensors_sha256({"x": rows.x}), written
        metrics = self._scores.get(key) or self.compute_metrics(weights, rows)
        self._scores = dict([*self._scores.items(), (key, metrics)][-_SCORES_KEPT:])
        return copy(metrics)  # with any statistics that they carry

    @staticmethod
    def note_cut(count: int, rows: Rows) -> None:
        if count:
            logger.warning("%s of %s rows are cut to model.max_tokens.", f"{count:,}", f"{len(rows):,}")
