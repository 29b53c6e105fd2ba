import json
import math
import re

import numpy as np
import pytest
from markupsafe import escape

from fedsim import Images, Words
from fedsim.api import write_report
from fedsim.common import exhibits
from fedsim.strategies import FedAvg

from support import HOSTILE, run

PICTURES = Images("Pictures", {name: np.eye(2, 3) for name in HOSTILE})
LINES = Words("Lines", {HOSTILE[0]: [(HOSTILE[0], 2), ("against", -1), ("idle", 0)], "empty": []}, HOSTILE[0])


class Showing(FedAvg):
    def report(self, round):
        return [PICTURES, LINES]


def test_images_are_drawn_and_words_are_shaded_as_text():
    finished = run(strategy=Showing, rounds=1)
    html = write_report(finished.path).read_text()
    # The heaviest has an opacity of 220 in 255, and half of its weight has 110.
    assert re.findall(r'<mark style="background: (#\w+)">(.*?)</mark>', html) == [
        ("#e69f00dc", escape(HOSTILE[0])),
        ("#56b4e96e", "against"),
        ("#e69f0000", "idle"),
    ]
    assert (html.count("<image"), "<script" in html, "$x_1$" in html) == (len(HOSTILE), False, True)
    assert (finished.path / "figures/method-1-pictures.pdf").is_file()


@pytest.mark.parametrize("exhibit", [PICTURES, LINES])
def test_they_are_stored_as_plain_data(exhibit):
    assert vars(exhibits.restore(json.loads(json.dumps(exhibits.stored(exhibit))))) == vars(exhibit)


@pytest.mark.parametrize("images", [{}, {"a": []}, {"a": [[]]}, {"a": [[1], [1, 2]]}, {"a": [[math.nan]]}], ids=str)
def test_images_that_cannot_be_drawn_are_refused(images):
    with pytest.raises(ValueError, match=r"needs|cannot be drawn"):
        Images("i", images)
