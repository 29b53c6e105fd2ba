import re

import pytest

from support import ROOT


@pytest.mark.parametrize(("page", "printed"), [("air", "was undone.*Blocked by the rule"), ("coca", "^$")])
def test_a_pages_python_runs_as_written(page, printed, capsys):
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs" / "papers" / f"{page}.md").read_text("utf-8"), re.DOTALL
    )
    exec(code, {})
    assert re.search(printed, capsys.readouterr().out, re.DOTALL)
