"""Saying which path the engine takes for a user's module."""

from ..engine.network import Traits


def describe(name: str, traits: Traits) -> str:
    """The path that the engine takes for a module, in a few sentences."""
    stacking = "Its seeds can be stacked."
    if not traits.stackable:
        why = "it draws random numbers" if traits.stochastic else "torch.vmap cannot run it"
        stacking = f"It runs one seed at a time, since {why}."
    size = f"{traits.size:,} trainable parameters"
    return f"Model: {name} has {size}. {stacking} {gradient_path(traits)}"


def gradient_path(traits: Traits) -> str:
    ruled = [key for key in traits.shapes if key in traits.linear | traits.convolutional]
    others = [key for key in traits.shapes if key not in ruled]
    if traits.coupled:
        examples = "none, since an example's output depends on the rest of its batch"
    elif traits.examples == "loop":
        examples = "a loop over the examples, which is slow, since torch.func cannot map over them"
    else:
        ways = (("Gram rules", ruled), ("torch.func", others))
        examples = "; ".join(f"{way} for {_some(keys)}" for way, keys in ways if keys)
    return f"Per-example gradients: {examples}."


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
