"""FLTrust: Cao et al. 2021 (arXiv:2012.13995)."""

from fedsim import WEIGHTS, Client, Round, SettingError, Updates, Weights, optimizing
from fedsim.strategies.robust import rules
from fedsim.strategies.server_rows import WithServerRows
from fedsim.toolkit.tensors import as_change, as_rows, from_vector, map_tensors, own
from fedsim.toolkit.training import count_steps, descend


class FLTrust(WithServerRows):
    """FLTrust (Cao et al. 2021): updates are weighted by how well they agree with the server's own update.

    The server trains on `data.server` as a client would, and gets the update g_0. Then

        w <- w + sum_i t_i (||g_0|| / ||g_i||) g_i / sum_i t_i,  with the trust t_i = max(0, cos(g_i, g_0)).

    It needs no honest majority, so buffers follow the server's own training. A round with no trusted update leaves the
    parameters unchanged. The paper's global learning rate is 1; `server: {name: sgd, lr: ...}` sets another.
    """

    takes_newcomers = True
    not_checkpointed = ("_client",)

    def setup(self, round: Round) -> None:
        model, rows = self.network_and_rows(round)
        labels = rows.held.y
        if labels.isnan().any() or (model.preparation.task == "classification" and (labels < 0).any()):
            raise SettingError("data.server", "FLTrust trains on these rows, and some have no label. Label them all.")

    def equip(self, client: Client, round: Round) -> None:
        self._client = client  # for its loss and its recipe

    def aggregate(self, updates: Updates) -> Weights:
        round, stacks = updates.round, updates.stacked()
        root = self._root_update(round)
        like = {name: step for name, step in root.items() if name not in round.buffers}
        direction = as_rows({name: step[None] for name, step in like.items()})[0]
        mean, trust = rules.trusted_mean(as_rows({name: stacks[name] for name in like}), direction)
        round.record(trusted_share=(trust > 0).double().mean())
        return as_change(root | from_vector(mean, like), stacks)

    def _root_update(self, round: Round) -> Weights:
        client, train = self._client, self._client.train
        model, rows = self.network_and_rows(round)
        batches = round.batches(train.batch_rows(len(rows)), count_steps(len(rows), train))
        with model.holding(map_tensors(own, round.weights)) as weights, model.training():
            parameters = {name: weights[name] for name in model.parameters}
            with optimizing(parameters, train, {}, train.lr_in(round.number)) as optimizer:
                descend(client, weights, optimizer, batches, {WEIGHTS: round.weights}, {})
            return {name: weights[name].detach() - old for name, old in round.weights.items()}
