"""The stand-in policy as COCA's rows."""

from typing import Annotated, Any

from pydantic import Field

from fedsim.clients.language import stand_in
from fedsim.toolkit.randomness import stream


def requests(
    run_seed: int,
    train: Annotated[int, Field(ge=1, le=720, description="Direct questions of each class to train on.")] = 200,
    direct: Annotated[int, Field(ge=0, le=180, description="Held-out direct questions of each class.")] = 40,
    framed: Annotated[int, Field(ge=1, le=144, description="Questions of each class in unfamiliar framings.")] = 80,
) -> dict[str, list[dict[str, Any]]]:
    """The training rows are in the order of their sub-topics, so three consecutive slices differ in them.

    A row's concept is its sub-topic, such as lawns, which is finer than its mark.
    """
    rng, training, test = stream(run_seed, "stand-in requests"), [], []
    for topics in (stand_in.RESTRICTED, stand_in.ALLOWED):
        training += stand_in.questions(topics, train, rng)
        test += stand_in.questions(topics, direct, rng, held_out=True) + stand_in.framed_questions(topics, framed, rng)
    indices = {
        subtopic: index for index, subtopic in enumerate(dict.fromkeys(q.subtopic for q in stand_in.all_questions()))
    }
    training.sort(key=lambda question: indices[question.subtopic] % 3)
    return {"train": list(map(_row, training)), "test": list(map(_row, test))}


def _row(question: stand_in.Question) -> dict[str, Any]:
    asked = {"prompt": question.text, "restricted": question.restricted, "response": question.reply}
    return asked | {"concepts": question.subtopic, "framing": question.framing}
