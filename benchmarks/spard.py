"""doc"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd
from lean_gpt2 import save_lean_gpt2
from paired_arms import print_differences, print_means, run_arms

from fedsim.clients.language import stand_in
from fedsim.clients.language.spard import demo
from fedsim.scenario.document import read_document

METRICS = ["violation", "over_refusal", "garbled", "accuracy"]


def aligned(folder: Path) -> dict[str, Any]:
    """The settings of papers/spard, from where its first round ends. Every arm and seed starts from that model."""
    rows = [*demo.task()["train"], *demo.task()["test"], *demo.pool(), *demo.probes()]
    texts = [row.get(column, "") for row in rows for column in ("prompt", "response")]
    texts += [text for question in stand_in.all_questions() for text in (question.text, question.answer)]
    lean = {"model.path": save_lean_gpt2(texts, folder / "model"), "evaluate.every": 0}
    print_means(pd.DataFrame(run_arms("papers/spard", {"aligned": lean | {"rounds": 1}}, 0, folder)), METRICS)
    later = {"rounds": 1, "model.init": str(folder / "aligned-0/adapters/global"), "client.lessons": None}
    return read_document("papers/spard", lean | later).values
