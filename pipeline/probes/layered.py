"""What the probes of the folded net share: its layers, its initial weights and its obstacles."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..engine.network import Network
from ..engine.stack import Stack
from ..instruments.anatomy import Anatomy, anatomy_of
from ..instruments.folding import Folded, fold, in_float64
from .base import FinalProbe, Slot

_NO_START = "It needs the initial weights, and the record has none."

# The runs of a sweep share a few networks between them.
_ANATOMIES: WeakKeyDictionary[Network, Anatomy] = WeakKeyDictionary()


class LayeredProbe(FinalProbe):
    @property
    def anatomy(self) -> Anatomy:
        setup = self.setup
        if setup.network not in _ANATOMIES:
            examples = setup.dataset.x[:2].to(setup.device)
            _ANATOMIES[setup.network] = anatomy_of(setup.network.module, examples)
        return _ANATOMIES[setup.network]

    @property
    def has_start(self) -> bool:
        return self.setup.initial_file is not None and self.setup.initial_file.exists()

    def shared(self) -> dict[str, Tensor | Slot]:
        """Each weight's shape as a matrix, and each obstacle as UTF-8 text."""
        shapes = [torch.Size(layer.shape) for layer in self.anatomy.layers]
        obstacles = self.anatomy.obstacles | {"initial": "" if self.has_start else _NO_START}
        arrays: dict[str, Tensor | Slot] = {
            "rows": torch.tensor([shape[0] for shape in shapes], dtype=torch.int64),
            "columns": torch.tensor([shape[1:].numel() for shape in shapes], dtype=torch.int64),
        }
        for need, text in obstacles.items():
            arrays[f"obstacle.{need}"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
        return arrays

    def last_and_first(self, stack: Stack) -> tuple[Folded, Folded | None]:
        """The net now and at its start, in float64, each folded with its own statistics."""
        layers = self.anatomy.layers
        last = fold(layers, in_float64(stack.weights), in_float64(stack.buffers))
        if not self.has_start:
            return last, None
        return last, fold(layers, *map(in_float64, self.setup.initial_tensors(stack.rows)))
