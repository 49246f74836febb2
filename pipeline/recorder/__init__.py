"""`Recorder`: the probes, attached to a user's own training loop.

| Module | Its part |
| --- | --- |
| `recorder` | the class, which follows the loop from `observe` to `finish` |
| `inputs`, `examples`, `optimizer` | reading the model, data and optimizers into a `Setup` |
| `obstacles` | which probes such a loop cannot have |
| `observer` | calling the probes' hooks on copies of the model |
| `steps`, `replay` | checking that each step is the optimizer's rule on the given loss |
| `provenance` | checking that the batches come from the given training set |
| `identity`, `saving` | telling loops apart, and joining them into runs |
"""
