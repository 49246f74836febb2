import pytest


@pytest.mark.parametrize("design", ["2^6 grid with holes", "random search, any size"])
def test_luck_on_one_key_seldom_passes_where_the_true_measure_does(benchmarks, design):
    rows = benchmarks("ranking").verdicts(design, "one key", 0).set_index("role")
    assert rows.tracks_gap["true"] == "yes"
    assert set(rows.tracks_gap["luck"]) == {"unclear"}
    assert (rows.beats_baseline[["luck", "blend"]] == "yes").mean() <= 0.05
