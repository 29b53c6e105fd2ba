"""A client with its own `work` can do a whole chunk at once."""

import pytest
import torch

import fedsim
from fedsim.strategies import FedAvg

from support import run

CHUNKS = []


class Nudging(fedsim.Client):
    def work(self, instruction, state, data):
        state["turns"] = state.get("turns", 0) + 1
        for tensor in instruction["weights"].values():  # they are its own copies
            tensor += state["turns"] * data.train.x.mean()
        return fedsim.Reply(instruction, len(data.train))


class Together(Nudging):
    def work_together(self, instructions, states, data):
        CHUNKS.append(len(data))
        return [self.work(*each) for each in zip(instructions, states, data, strict=True)]


class Failing(Together):
    def work_together(self, instructions, states, data):
        super().work_together(instructions, states, data)
        raise ValueError("too late")


class Short(Together):
    def work_together(self, instructions, states, data):
        return super().work_together(instructions, states, data)[1:]


class Reworked(Together):
    def work(self, instruction, state, data):
        return super().work(instruction, state, data)


@pytest.mark.parametrize(
    ("client", "chunks", "warning"),
    [
        (Together, [2, 2] * 3, None),
        (Failing, [2, 2] * 3, "batching raised ValueError: too late"),
        (Short, [2, 2] * 3, "gave 1 replies for 2 clients"),
        (Reworked, [], "Reworked has its own `work`"),
    ],
)
def test_a_chunk_at_once_equals_one_at_a_time(client, chunks, warning, caplog):
    alone = run(strategy=FedAvg, client=Together, runtime={"chunk": 3, "vectorize": False})
    CHUNKS.clear()
    together = run(strategy=FedAvg, client=client, runtime={"chunk": 3, "workers": 1})
    torch.testing.assert_close(together.weights, alone.weights, rtol=0, atol=0)
    assert chunks == CHUNKS
    assert warning in caplog.text if warning else not caplog.text


def test_clients_that_write_into_a_shared_instruction_work_alone(caplog):
    class OneStep(fedsim.SteppedStrategy):
        def steps(self, round):
            updates = yield fedsim.Step({"weights": round.weights}, {"weights": fedsim.Part(round.weights, "sum")})
            return updates.mean()

    alone, together = (run(strategy=OneStep, client=Together, runtime={"vectorize": each}) for each in (False, True))
    torch.testing.assert_close(together.weights, alone.weights, rtol=0, atol=0)
    assert "the client writes into its instruction" in caplog.text
