import pytest
from gapscope.analysis.key_values import is_named, ordered, row_order
from gapscope.analysis.tables import key_column
from hypothesis import given
from hypothesis import strategies as st


def test_absent_values_come_first_then_numbers_then_lists_and_then_names_as_typed():
    values = ["sgd", "[128, 8]", 100, "adam", None, "[32, 64]", 2.5, "1e-3"]
    assert ordered(values) == [None, "1e-3", 2.5, 100, "[32, 64]", "[128, 8]", "sgd", "adam"]


@given(st.lists(st.integers(-1000, 1000), min_size=1))
def test_a_column_that_mixes_numbers_with_names_sorts_its_numbers_by_size(numbers):
    column = key_column(["full", *numbers, None])
    assert column.sort_values().dropna().tolist() == [*map(str, sorted(numbers)), "full"]


def test_a_sweep_keeps_its_nesting_and_has_its_numbers_in_order():
    labels = [{"a.x": x, "a.y": y} for y in (100, 20) for x in (1, 2)]
    assert row_order(labels) == [2, 3, 0, 1]


@pytest.mark.parametrize(
    ("value", "text"), [(0.001, "1e-3"), (None, "null"), (True, "true"), ("['a', 2]", "[a,2.0]")]
)
def test_a_user_may_type_a_value_as_an_override_would(value, text):
    assert is_named(value, text)
    assert not is_named(value, "1")
