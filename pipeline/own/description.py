"""Saying which path the engine takes for a user's module."""

from ..engine.network import Traits


def describe(name: str, traits: Traits) -> str:
    """The path that the engine takes for a module, in a few sentences."""
    size = f"Model: {name} has {traits.size:,} trainable parameters."
    if traits.plain:
        path = f"It runs as plain PyTorch, one seed at a time, since {traits.plain}."
    elif traits.stackable:
        path = "Its seeds can be stacked."
    else:
        path = "It runs one seed at a time, since it draws random numbers."
    return f"{size} {path} {gradient_path(traits)}"


def gradient_path(traits: Traits) -> str:
    ruled = [key for key in traits.shapes if key in traits.linear | traits.convolutional]
    others = [key for key in traits.shapes if key not in ruled]
    if traits.coupled:
        examples = "none, since an example's output depends on the rest of its batch"
    elif traits.examples == "loop":
        examples = "a loop over the examples, which is slow"
    else:
        ways = (("Gram rules", ruled), ("torch.func", others))
        examples = "; ".join(f"{way} for {_some(keys)}" for way, keys in ways if keys)
    return f"Per-example gradients: {examples}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
