"""How close the certificates come to the test error on MNIST, and what they cost."""

import json
import tempfile
from functools import partial

import torch
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs.plan import plan_sweep
from torch import Tensor, nn
from torch.nn import functional

from .timing import seconds
from .training import tables_of

_DONG = "task=dong_mnist scale=paper measures=[certificates]"
_ALL = "data=mnist data.n_train=60000 probes.gap.points=2"
CASES = {
    "digits": "measures=[certificates] optimizer.lr=0.05 train.epochs=60",
    "Dong, SGD": _DONG,
    "Dong, SGLD": f"{_DONG} optimizer=sgld",
    "CNN": f"{_ALL} model=custom model._target_={__name__}.ConvNet train.loss={__name__}.smoothed "
    "optimizer.lr=0.05 optimizer.momentum=0.9 optimizer.weight_decay=5e-4 optimizer.warmup=0.2 "
    "optimizer.schedule=cosine train.batch_size=64 train.epochs=8 seeds=1 "
    "measures=[certificates] probes.twin.fold=6000 analysis.delta=0.01",
    "PAC-Bayes": f"{_ALL} model.width=32,128 optimizer.lr=0.05 train.epochs=2 seeds=3 "
    "measures=[pacbayes]",
}
_SHOWN = "test_error risk_holdout risk_twin twin_fold_error twin_disagreement "
_SHOWN += "risk_pacbayes pacbayes_test_error pacbayes_kl"

smoothed = partial(functional.cross_entropy, label_smoothing=0.1)


class ConvNet(nn.Sequential):
    """Three convolutions with batch norm, for 28×28 images, which it warps a little in training."""

    def __init__(self, num_outputs: int) -> None:
        layers: list[nn.Module] = []
        for before, after, side in ((1, 24, 5), (24, 48, 3), (48, 64, 3)):
            convolution = nn.Conv2d(before, after, side, padding=side // 2, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
        super().__init__(*layers, nn.Flatten(), nn.Linear(64 * 9, num_outputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            warps = torch.eye(2, 3).to(x) + 0.12 * (2 * torch.rand(len(x), 2, 3).to(x) - 1)
            grid = functional.affine_grid(warps, list(x.shape), align_corners=False)
            x = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        return super().forward(x)


def compare(only: str | None) -> None:
    """Each case is trained without measures, and then gets its certificates."""
    for name, keys in CASES.items():
        if (only or "") not in name:
            continue
        with tempfile.TemporaryDirectory() as store:
            words = [*keys.split(), f"store={json.dumps(store)}"]
            bare = [word for word in words if not word.startswith("measures=")] + ["measures=[]"]
            plans = [plan_sweep(compose_sweep(each, True)).jobs for each in (bare, words)]
            training, added = (seconds(tables_of, jobs, store) for jobs in plans)
            summary = tables_of(plans[1], store).summary
        print(f"  {name}: training takes {training:.1f} s, and the certificates add {added:.1f} s")
        for _, rows in summary.groupby("run", sort=False):
            means = rows.set_index("measure")["mean"]
            found = [f"{each} {means[each]:.4g}" for each in _SHOWN.split() if each in means]
            print(f"    {', '.join(found)}", flush=True)
