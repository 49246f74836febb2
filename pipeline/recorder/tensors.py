"""Reading the tensors of a user's live model, which is never run or changed."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from ..engine.attributes import ATTRIBUTE, changed, copy_module, outline
from ..engine.network import Network, Tensors
from ..engine.stack import Stack
from ..engine.state import in_layout
from ..errors import UserError
from ..own.modules import as_built


class LiveTensors:
    """Those weights, buffers and stored attributes of `model` that `network` knows by `names`."""

    def __init__(self, model: nn.Module, network: Network, names: Iterable[str]) -> None:
        self._model, self._network, self.names = model, network, list(names)
        layers = dict(model.named_modules(remove_duplicate=False))
        # A layer may replace a tensor, so only the layer is kept.
        self._holders = [
            (None, name) if name.startswith(ATTRIBUTE) else (layers[path], leaf)
            for name in self.names
            for path, _, leaf in [name.rpartition(".")]
        ]
        self._has_attributes = any(layer is None for layer, _ in self._holders)

    def read(self) -> list[Tensor]:
        """The tensors themselves, in the order of `names`."""
        stored = self._network.tensors_of(self._model)[1] if self._has_attributes else {}
        return [
            stored[name] if layer is None else getattr(layer, name) for layer, name in self._holders
        ]


def copied_tensors(
    model: nn.Module, network: Network, given: Mapping[str, Tensor] | None = None
) -> tuple[Tensors, Tensors]:
    """The weights and buffers of `model`, or of its state_dict `given`, as one seed's stack."""
    saved = model.state_dict().keys() if given is not None else ()
    groups: tuple[Tensors, Tensors] = {}, {}
    for group, templates in zip(groups, network.tensors_of(network.module), strict=True):
        values = LiveTensors(model, network, templates).read()
        for (name, like), value in zip(templates.items(), values, strict=True):
            if given is not None and name in saved:
                value = _earlier(given, name, value)
            group[name] = in_layout(name, value.detach().to(like)[None], network.traits)
    return groups


def unfollowed_change(model: nn.Module, first: dict[str, str], stack: Stack) -> str:
    """Why `stack`, a copy of the tensors of `model`, does not compute what `model` does, or "".

    `first` is the model's `outline` from when the stack's network was made.
    """
    stored = {name.removeprefix(ATTRIBUTE) for name in stack.buffers}
    paths = [path for path in changed(first, outline(model, False)) if path not in stored]
    if not paths:
        return ""
    part = stack.samples.train.part(slice(16))
    module = as_built(copy_module(model), x := part.inputs()[0])
    module.train(False)
    stack.seed_randomness("evaluation", stack.step)
    with torch.enable_grad():  # its forward pass may take gradients
        expected = module(x).detach()
    found = stack.outputs(part)[0]
    if not (found - expected).abs().max() > 1e-3 * expected.abs().max():
        return ""
    return (
        f"The loop changed the model's {paths[0].removesuffix('()')}, which the Recorder's copy "
        "does not follow. Keep what the loop changes in a buffer."
    )


def _earlier(given: Mapping[str, Tensor], name: str, live: Tensor) -> Tensor:
    if name not in given or given[name].shape != live.shape:
        raise UserError(
            f"`initial` has no tensor {name} of shape {tuple(live.shape)}. Give a copy of this "
            "model's state_dict() from before training."
        )
    if live.requires_grad and given[name].data_ptr() == live.data_ptr():
        raise UserError(
            "`initial` shares its memory with the model, so it holds the trained weights. Take "
            "copy.deepcopy(model.state_dict()) before training."
        )
    return given[name]
