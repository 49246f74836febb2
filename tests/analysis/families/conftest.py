import pytest
from tiny_runs import summary_of


@pytest.fixture
def run():
    return summary_of
