"""Resuming a run whose client reads its rows as written."""

import pytest

import fedsim
from fedsim.data.written import Written

from support import write


class Reader(fedsim.Client):
    as_written, default_model = fedsim.AsWritten(), "none"

    def work(self, instruction, state, data):
        return fedsim.Reply({}, len(data.train))


def run(note, rounds):
    write("rows/a.csv", "text,size\none,1\ntwo,2\n")
    write("rows/b.csv", f"text,size,note\nsix,6,{note}\nten,10,\n" if note else "text,size\nsix,6\nten,10\n")
    scenario = {"data": {"source": "rows", "test": 0}, "partition": "site", "client": Reader, "rounds": rounds}
    return fedsim.run(scenario, "out", resume=True)


@pytest.mark.parametrize(("before", "after"), [("old", "new"), (None, "added"), ("removed", None)])
def test_a_change_to_a_column_that_only_one_file_has_refuses_a_resume(before, after):
    assert [run(before, rounds).rounds for rounds in (1, 2)] == [1, 2]
    with pytest.raises(fedsim.InputError, match=r"the data in .* has changed"):
        run(after, 3)


def test_a_run_whose_digest_left_out_such_a_column_resumes(monkeypatch):
    whole = Written.fingerprint
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(Written, "fingerprint", lambda *arguments: whole(*arguments).partition("+")[0])
        assert "+" not in run("old", 1).summary["data"]["written"]
    assert run("old", 2).rounds == 2
