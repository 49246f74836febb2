"""The JAX baseline trains the model that gapscope trains."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

# In a process of its own, since JAX's threads make a later fork unsafe.
CHECK = """
import jax, numpy as np, torch
from benchmarks import jax_training, peer
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.engine.loop import Callback, Loop
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.engine.threads import Workers
from gapscope.pipeline.jobs.execute import Unattended
from gapscope.pipeline.jobs.plan import plan_sweep

words = "model.width=20 model.depth=2 data.n_train=100 train.batch_size=20 train.epochs=2 seeds=2"
sweep = compose_sweep([*words.split(), "optimizer.lr=0.1", "measures=[]"])
setup = Setup.of(plan_sweep(sweep).jobs[0].config, torch.device("cpu"))
problem, state = peer.problem_of(setup), setup.initial_state()
with Workers(setup.network, 2, 20, setup.device) as workers:
    arguments = setup.samples, Callback(), workers, Unattended(), None
    Loop(setup.training, state, [0, 1], *arguments).run()

order = torch.cat([epoch_order("training", "shuffle", [0, 1], epoch, 100) for epoch in (0, 1)], 1)
batches = [
    np.take_along_axis(each, order.numpy(), 1).reshape(2, 10, 20).swapaxes(0, 1)
    for each in (problem.rows, problem.labels)
]

def trained(lr, noise_var):
    layers, key = jax.tree.map(jax.numpy.array, problem.layers), jax.random.key(0)
    found = jax_training.take_steps(layers, problem.pool, *batches, key, lr, noise_var)
    return jax.tree.leaves(found)

starts = jax.tree.leaves(problem.layers)
for theirs, ours, start in zip(trained(0.1, 0.0), state.weights.values(), starts, strict=True):
    ours = ours.mT if ours.dim() == 3 else ours
    np.testing.assert_allclose(theirs, ours, atol=1e-5)
    assert np.abs(theirs - start).max() > 1e-3

moves = np.concatenate([np.ravel(a - b) for a, b in zip(trained(0.0, 1e-3), starts, strict=True)])
assert abs(moves.var() / (10 * 1e-3) - 1) < 0.1 and np.all(moves != 0)
assert jax_training.seconds(problem, jax_training.Way(2, 1, "threefry2x32"), 10) > 0
"""


@pytest.mark.skipif(find_spec("jax") is None, reason="JAX is not installed")
def test_jax_ends_at_gapscopes_weights_and_its_noise_has_the_variance():
    start = f"import sys; sys.path.append({str(Path(__file__).parents[2])!r})"
    ended = subprocess.run([sys.executable, "-c", start + CHECK], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
