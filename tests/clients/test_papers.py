import pytest

from fedsim.engine.method import resolve_method
from fedsim.scenario import schema
from fedsim.scenario.document import read_document


@pytest.mark.parametrize(
    "name", ["shampoo-rate", "branch-and-cut", "sarl", "repo", "ps-ppo", "spard", "coca", "moe-routes"]
)
def test_a_paper_keeps_its_client_under_another_strategy(name):
    document = read_document(f"papers/{name}", {"strategy": "median"})
    strategy, client = resolve_method(schema.validate(document.values), document)
    assert (strategy.code.name, client.code.name) == ("median", name)
