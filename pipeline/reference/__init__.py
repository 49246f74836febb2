"""Each quantity computed the slow, plain way, with the libraries that the papers used.

The functions take an ordinary module and tensors, and use none of the engine's arithmetic.
`gapscope verify` and the tests check gapscope against them, and the benchmarks time them.
Their argument `loss` maps outputs and labels to each example's loss.
"""
