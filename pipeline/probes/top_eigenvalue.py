"""The largest eigenvalue of the Hessian of the mean training loss."""

import numpy as np
import torch

from ..engine.network import Tensors
from ..engine.samples import random_part
from ..engine.stack import Stack
from ..engine.streams import stream
from ..instruments.curvature import hessian_product
from ..instruments.lanczos import top_eigenvalues
from .base import Slot
from .hessian import CurvatureProbe


class TopEigenvalue(CurvatureProbe):
    name = "top_eigenvalue"

    def slots(self) -> dict[str, Slot]:
        return {
            "value": Slot(),
            "residual": Slot(),
            "products": Slot((), torch.int64, 0),
            "converged": Slot((), torch.bool, False),
        }

    def measure(self, stack: Stack) -> Tensors:
        settings, size = self.setup.config.probes.top_eigenvalue, stack.network.traits.size
        split = random_part(stack.samples.train, settings.examples, "curvature", stack.seeds)
        draws = [stream(self.name, seed).standard_normal(size, np.float32) for seed in stack.seeds]
        start = torch.from_numpy(np.stack(draws)).to(next(iter(stack.weights.values())))
        return vars(top_eigenvalues(hessian_product(stack, split), start, settings.tolerance))


PROBE = TopEigenvalue
