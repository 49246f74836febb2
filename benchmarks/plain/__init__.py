"""How a researcher would get each family's numbers without gapscope, for `wide` and `recorder`.

`estimators` and `networks` have the pure functions that only the benchmarks need, beside those of
`gapscope.pipeline.reference`. `families` times them all.
"""
