import torch
from gapscope.pipeline.builders.setup import Setup
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from tiny_runs import TINY


def test_a_linear_model_s_operations_are_those_of_its_passes(benchmarks):
    overrides = [*TINY, "model.depth=0", "seeds=2", "train.epochs=3", "probes.gap.points=2"]
    job = plan_sweep(compose_sweep([*overrides, "measures=[]"])).jobs[0]
    counted = benchmarks("__main__").training.operations(
        job, Setup.of(job.config, torch.device("cpu"))
    )
    one_product = 2 * 64 * 10  # for one example
    training, evaluation = 3 * 100 * 2, 2 * (100 + 100)
    assert counted == 2 * (training + evaluation) * one_product
