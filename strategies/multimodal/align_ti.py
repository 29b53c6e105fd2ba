"""Align-TI's choice of the teacher's layer, made once for all clients. The paper has no server, so this is ours."""

from collections.abc import Mapping, Sequence

import torch

from fedsim import Answer, Chart, Client, ClientData, Exhibit, Note, Part, Parts, Round, SettingError, Wrapper
from fedsim.clients.multimodal.align_ti.client import LAYER, AlignTiClient

_TOPIC, _SUMS, _PAIRS = "layer scores", "sums", "pairs"


def answer_scores(client: Client, instruction: Parts, state: Parts, data: ClientData) -> Parts:
    assert isinstance(client, AlignTiClient)
    sums, pairs = client.layer_scores(data)
    if not data.floor.admits(pairs, "its scores of the teacher's layers"):
        sums, pairs = torch.zeros_like(sums), 0
    return {_SUMS: sums, _PAIRS: sums.new_tensor(pairs)}


class AlignTi(Wrapper):
    """Chooses one teacher layer for all clients of Align-TI (Chen et al. 2026, arXiv:2602.09483).

    The first cohort sends each layer's sum of scores and its number of question pairs. The layer with the highest mean
    wins. Everything else is left to the base strategy.
    """

    queries: Mapping[str, Answer] = {_TOPIC: answer_scores}
    layers_to_score = 0
    scores: Sequence[float] = ()
    """Each layer's IRS, once a cohort has had pairs of questions."""

    def equip(self, client: Client, round: Round) -> None:
        super().equip(client, round)
        if not isinstance(client, AlignTiClient):
            raise SettingError("client", "the strategy align-ti needs its own client. Write `client: align-ti`.")
        self.layers_to_score = client.network.teacher_layers * client.chooses_layer

    def select(self, round: Round) -> Sequence[str]:
        cohort = super().select(round)
        if self.layers_to_score and not self.scores:
            blank = torch.zeros(self.layers_to_score, dtype=torch.float64)
            expects = {_SUMS: Part(blank, "sum"), _PAIRS: Part(blank[0], "sum")}
            answers = round.ask(_TOPIC, {client: {} for client in cohort}, expects)
            if answers.clients and (pairs := float(answers.part(_PAIRS).sum())):
                self.scores = (answers.part(_SUMS).sum() / pairs).tolist()
                round.record(teacher_layer=self._chosen()[LAYER])
        return cohort

    def instruct(self, round: Round, client: str) -> Parts:
        return super().instruct(round, client) | self._chosen()

    def instruct_evaluation(self, round: Round, client: str) -> Parts:
        return super().instruct_evaluation(round, client) | self._chosen()

    def report(self, round: Round) -> Sequence[Exhibit]:
        found = [*super().report(round)]
        if self.scores:
            caption = f"1 - cos between its attention for two questions. IVA used layer {self._chosen()[LAYER]}."
            columns = {"layer": map(str, range(len(self.scores))), "score": self.scores}
            found.append(Chart("How far the question moves each of the teacher's layers", columns, caption, "bar"))
        elif self.layers_to_score:
            found.append(Note("No client had enough images with two questions, so IVA weighted all tokens alike."))
        return found

    def _chosen(self) -> Parts:
        return {LAYER: max(range(len(self.scores)), key=self.scores.__getitem__)} if self.scores else {}
