"""What a standing server and a site tell each other about studies, beside the work of the one that runs."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from fedsim.deployment.issuing import is_name
from fedsim.report.wording import one_line

NOTICE, FILE = "notice", "file/"
"""The task and its part, and what the names of the blocks with a study's content begin with."""
MOST_OPEN = 1000


def _as_name(name: str) -> str:
    if not is_name(name):
        raise ValueError("it cannot name a study")
    return name


StudyName = Annotated[str, AfterValidator(_as_name)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{0,64}$")]
Words = Annotated[str, AfterValidator(lambda text: one_line(text, 500))]
"""Text from another machine, made safe for a terminal."""

State = Literal["waiting", "running", "without", "finished", "failed", "cancelled"]
"""`without` is a study that has begun, and that this site cannot join."""
Answer = Literal[
    "ready", "waiting", "changed", "rejected", "over-budget", "no-epsilon", "outside", "no-data", "only-evaluates",
    "unable", "ended",
]  # fmt: skip
ANSWERS: dict[Answer, str] = {
    "ready": "it has approved the study",
    "waiting": "it has yet to approve the study",
    "changed": "the study has changed since it approved it, and needs a new approval",
    "rejected": "it has rejected the study",
    "over-budget": "the study would pass its privacy budget",
    "no-epsilon": "it has a privacy budget, and the study has no `privacy.level: example` to count against it",
    "outside": "the study names a file or a setting outside what the site offers",
    "no-data": "it offers no data under the name that the study asks for",
    "only-evaluates": "it only evaluates, and the study does not name it as data.test_site",
    "unable": "it cannot run the study, and only the site's own output says why",
    "ended": "a study of this name has already ended there",
}
"""All that a site can say of a study, apart from the reason that its operator types."""


class Entry(BaseModel):
    name: StudyName
    state: State
    digest: Digest = ""
    remark: Words = ""


class Notice(BaseModel):
    """The studies that are open to a site, and the ends of those that it still takes to be."""

    studies: Annotated[list[Entry], Field(max_length=2 * MOST_OPEN)] = []
    enclosed: str = ""
    """The study whose content comes with it."""


class Stance(BaseModel):
    answer: Answer
    digest: Digest = ""
    """The digest of the content that the answer is about."""
    reason: Words = ""
    revision: Digest = ""
    """It changes when the site's operator changes anything, so that a study which stopped is worth another try."""


class Stances(BaseModel):
    """A site's reply to a notice."""

    studies: Annotated[dict[StudyName, Stance], Field(max_length=MOST_OPEN)] = {}
    wanted: str = ""
    """A study whose content it lacks."""
    data: list[Words] = []
    epsilon: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
