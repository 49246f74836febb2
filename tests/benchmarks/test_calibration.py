def test_a_gaps_interval_holds_its_mean_over_splits_of_digits_and_is_not_needlessly_wide(
    benchmarks,
):
    bench = benchmarks("calibration")
    small = "data.n_train=648 seeds=6 model.width=16 optimizer.lr=0.2 train.epochs=4"
    summary = bench.summaries(bench.digits_split, [*small.split(), "probes.gap.points=2"], 40)
    gaps = bench.calibration(summary).loc[["loss_gap", "error_gap"]]
    assert (gaps.hold >= 34).all()
    assert (gaps.stderr < 1.5 * gaps.scatter).all()
    assert (gaps.stderr_seeds < 0.6 * gaps.scatter).all()
