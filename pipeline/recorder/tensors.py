"""Copies of the tensors of a user's live model, as the engine keeps one seed's."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from ..engine.network import Network, Tensors
from ..engine.state import in_layout
from ..errors import UserError


def holders(model: nn.Module, names: Iterable[str]) -> list[tuple[nn.Module, str]]:
    """Each tensor's layer and attribute. A layer may replace a tensor, so that is never kept."""
    paths = (name.rpartition(".") for name in names)
    return [(model.get_submodule(path), leaf) for path, _, leaf in paths]


def copied_tensors(
    model: nn.Module, network: Network, given: Mapping[str, Tensor] | None = None
) -> tuple[Tensors, Tensors]:
    """The weights and buffers of the live `model`, or of its state_dict `given`."""
    saved = model.state_dict().keys() if given is not None else ()
    groups: tuple[Tensors, Tensors] = {}, {}
    for group, templates in zip(groups, network.tensors_of(network.module), strict=True):
        for (name, like), holder in zip(templates.items(), holders(model, templates), strict=True):
            value = getattr(*holder)
            if given is not None and name in saved:
                value = _earlier(given, name, value)
            group[name] = in_layout(name, value.detach().to(like)[None], network.traits)
    return groups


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
