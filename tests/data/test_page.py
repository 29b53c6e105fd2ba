"""The manual's page about data."""

import fedsim

from reader import SHORT, follow
from support import visits


def test_the_manuals_page():
    visits(160).drop(columns="row_id").to_csv("patients.csv", index=False)
    printed = follow("data", *SHORT).printed.splitlines()
    assert printed[-161] == "prediction,p_sick,p_well,flag"
    assert len(fedsim.load("runs/study").clients) == 4
