"""Building a run's module from its config, and naming its faults before training.

The module is one of `gapscope.models`, or the user's own (`model=custom`).
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from hydra.utils import get_object
from torch import Tensor, nn

from ..config.schema import RECORDED, Config, augmentation_function, loss_name
from ..data.dataset import Dataset
from ..data.fields import Layout
from ..engine.attributes import copy_module, has_pre_hooks
from ..engine.network import Loss, Network
from ..engine.rng import fixed_seed, torch_seed
from ..support.errors import UserError, nearest
from ..support.importing import explain, user_code, user_object
from .binary import SINGLE, as_binary, needs_one_output, with_loss
from .convention import Binary, Convention, convention_of, find_call, find_convention
from .loss import ExampleLoss, user_loss

# Gives the module of a seed, with its initial weights.
Build = Callable[[int], nn.Module]

# The pool's first examples, on which a user's module is called once to build its lazy layers.
_BUILD_EXAMPLES = 2
_TRIAL_EXAMPLES = 5
_MAX_VOCABULARY = 1_000_000
_SIZE = "{size}"


def is_custom(config: Config) -> bool:
    return config.model["name"] == "custom"


def is_built_in(config: Config) -> bool:
    """Whether neither the model nor the loss is the user's."""
    return not (is_custom(config) or config.data.name == RECORDED or "." in config.train.loss)


def model_name(config: Config) -> str:
    return str(config.model["_target_"]) if is_custom(config) else f"model={config.model['name']}"


def code_identity(config: Config) -> dict[str, str]:
    """A hash of the source of the user's own model and loss, where the config names them."""
    return {key: user_code(target, key).digest() for key, target in user_targets(config).items()}


def user_targets(config: Config) -> dict[str, str]:
    """By key, the dotted names of the user's own model and loss."""
    targets = {"model._target_": _target(config)} if is_custom(config) else {}
    if function := augmentation_function(config):
        targets["train.augment"] = function
    return targets | ({"train.loss": config.train.loss} if "." in config.train.loss else {})


def build_module(config: Config, dataset: Dataset, seed: int) -> nn.Module:
    """The module with one seed's initial weights, on the CPU, without its convention's hooks."""
    constructor, name = _constructor(config), model_name(config)
    given = {k: v for k, v in config.model.items() if k not in ("name", "_target_")}
    shape = _several_inputs(dataset) or dataset.input_shape
    offered = {"input_shape": shape, "num_outputs": _outputs_offered(config, dataset)}
    named = inspect.signature(constructor).parameters
    arguments = {key: value for key, value in offered.items() if key in named}
    if _embeds_tokens(config):
        arguments["vocabulary"] = _vocabulary(dataset)
    arguments |= copy.deepcopy(given)  # a constructor may change a list that it is given
    _check_arguments(constructor, arguments, name)
    draws = torch_seed("initial weights", *(() if config.train.shared_init else (seed,)))
    try:
        if not is_custom(config):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(draws)
                return constructor(**arguments)
        with fixed_seed(draws):
            module = constructor(**arguments)
            if not isinstance(module, nn.Module):
                raise UserError(
                    f"{name} returns a {type(module).__name__}. Set model._target_ to an "
                    "nn.Module class, or to a function that returns an nn.Module."
                )
            return as_built(module, dataset.x[:_BUILD_EXAMPLES], dataset.layout)
    except UserError:
        raise
    except Exception as error:
        keys = "".join(f" model.{key}={value}" for key, value in given.items())
        raise UserError(
            f"Building {name} for inputs of shape {shape} raised {explain(error)} "
            f"Check the model against the data{f', and the keys{keys}' if keys else ''}."
        ) from error


def builder(config: Config, dataset: Dataset) -> Build:
    """`build_module` by seed, as the engine calls it: with its `Convention` attached.

    It gives copies if the constructor hands out layers that it keeps.
    """
    build: Build = partial(build_module, config, dataset)
    if not is_custom(config):
        _check_inputs(config, dataset)
        if _outputs_offered(config, dataset) == dataset.num_outputs:
            return build
    first, second = build(0), build(0)
    shares = not set(map(id, first.parameters())).isdisjoint(map(id, second.parameters()))
    convention = _convention(config, dataset, copy_module(first) if shares else first)
    unused = {0: second}

    def attached(seed: int) -> nn.Module:
        module = unused.pop(seed) if seed in unused else build(seed)
        return convention.attach(copy_module(module) if shares else module)

    return attached


def trial_examples(dataset: Dataset) -> tuple[Tensor, Tensor]:
    """A copy of a few examples from all over the pool, which may be sorted."""
    rows = trial_rows(len(dataset.x))[_BUILD_EXAMPLES:]
    return dataset.x[rows], dataset.y[rows]


def trial_rows(pool: int) -> list[int]:
    """The pool's rows that a module is called on before training: to build it, then to try it."""
    spread = torch.linspace(0, pool - 1, _TRIAL_EXAMPLES, dtype=torch.float64).long()
    return [*range(_BUILD_EXAMPLES), *spread.tolist()]


def check_fit(config: Config, dataset: Dataset, module: nn.Module, loss: Loss) -> None:
    """Raise an error unless the module and the loss, on the CPU, work on the data."""
    (x, y), name = trial_examples(dataset), model_name(config)
    with fixed_seed(0), torch.enable_grad():
        outputs = trial_outputs(module, x, name)
        wanted = (len(x), dataset.num_outputs)
        free = dataset.task == "regression" and (
            isinstance(loss, ExampleLoss) or (outputs.dim() == 1 and dataset.num_outputs == 1)
        )
        if outputs.shape != wanted and not free:
            raise UserError(
                f"{name} returns the shape {tuple(outputs.shape)} for {len(x)} examples, and the "
                f"data needs {wanted}: one output for each "
                f"{'class' if dataset.classes else 'target'}. Give its constructor an argument "
                "num_outputs, and use that in the last layer."
            )
        if isinstance(loss, ExampleLoss):
            loss.check(outputs, y)


def as_built(module: nn.Module, x: Tensor, layout: Layout | None = None) -> nn.Module:
    """Change `module` in place: float32, with every tensor known to torch, in training mode."""
    module.float()
    if lazy := [p for p in module.parameters() if isinstance(p, nn.UninitializedParameter)]:
        module.train(False)
        x, name = x.to(lazy[0].device, copy=True), type(module).__name__
        call = Convention() if layout is None else find_call(module, x, layout, name)
        with torch.no_grad():
            call.output(module, x)
    for layer in module.modules():
        # A plain tensor attribute, such as random features, then belongs to its seed and device.
        # Hooks such as spectral_norm's keep attributes that they compute anew in each pass.
        if not has_pre_hooks(layer) and not isinstance(layer, torch.jit.ScriptModule):
            for name, value in list(vars(layer).items()):
                if isinstance(value, Tensor) and not value.requires_grad:
                    delattr(layer, name)
                    value = value.float() if value.is_floating_point() else value
                    layer.register_buffer(name, value, persistent=False)
    module.train()
    return module


def trial_outputs(module: nn.Module, x: Tensor, name: str) -> Tensor:
    """The outputs on a few examples, after a check of both passes. They may change `module`."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError(
            f"{name} has no trainable parameters. Keep its layers in attributes, an nn.Sequential "
            "or an nn.ModuleList (not a plain list), and leave at least one unfrozen."
        )
    if tensor := next((key for key, p in module.named_parameters() if p.is_complex()), None):
        raise UserError(
            f"{name} has the complex parameter {tensor}, and the measures are defined for real "
            "weights. Keep it as real numbers with a last axis of 2, and pass it through "
            "torch.view_as_complex in forward."
        )
    for training in (False, True):
        try:
            module.train(training)
            outputs = module(x.clone())
            if training:
                outputs.sum().backward()
        except Exception as error:
            raise UserError(
                f"{name} failed on a batch of shape {tuple(x.shape)} and type {x.dtype} with "
                f"{explain(error)} Its forward pass must take one such batch, and be "
                "differentiable in float32."
            ) from error
        if outputs.shape[:1] != x.shape[:1]:
            raise UserError(
                f"{name} returns the shape {tuple(outputs.shape)} for a batch of shape "
                f"{tuple(x.shape)}. Return one row for each example, with the batch axis first."
            )
    return outputs.detach()


def describe(name: str, network: Network) -> str:
    """The path that the engine takes for a module, in a few sentences, still without its size."""
    traits = network.traits
    size = f"Model: {name} has {_SIZE} trainable parameters."
    if traits.plain:
        path = f"It runs as plain PyTorch, one seed at a time, since {traits.plain}."
    elif traits.stackable:
        path = "Its seeds can be stacked."
    elif traits.mappable:
        path = "It runs one seed at a time, which is faster for a net of its size."
    else:
        path = "It runs one seed at a time, since it draws random numbers."
    sentences = size, convention_of(network.module).describe(), path, gradient_path(network)
    return " ".join(filter(None, sentences))


def with_sizes(description: str, sizes: Collection[int]) -> str:
    """A text of `describe`, with the numbers of parameters of the models that share it."""
    ends = sorted({min(sizes), max(sizes)})
    return description.replace(_SIZE, " to ".join(f"{size:,}" for size in ends), 1)


def gradient_path(network: Network) -> str:
    """How the per-example gradients are found, in a sentence."""
    traits = network.traits
    ruled = [key for key in traits.shapes if key in traits.captured]
    others = [key for key in traits.shapes if key not in ruled]
    if traits.coupled:
        examples = "none, since an example's output depends on the rest of its batch"
    elif network.loops_over_examples:
        examples = "a loop over the examples, which is slow"
    else:
        ways = (("Gram rules", ruled), ("torch.func", others))
        examples = "; ".join(f"{way} for {_some(keys)}" for way, keys in ways if keys)
    return f"Per-example gradients: {examples}."


def _convention(config: Config, dataset: Dataset, module: nn.Module) -> Convention:
    """From trial passes, which may change `module`."""
    (x, y), name, loss = trial_examples(dataset), model_name(config), loss_name(config)
    two_classes = len(dataset.classes) == 2
    wanted = [(dataset.num_outputs,), *(SINGLE if two_classes or dataset.num_outputs == 1 else ())]
    layout = dataset.layout if is_custom(config) else None
    convention, outputs = find_convention(module, x, layout, wanted, name)
    if outputs is None:
        return convention
    if not (two_classes and outputs.shape[1:] in SINGLE and outputs.numel() == len(x)):
        return with_loss(convention, user_loss(loss), outputs, y) if "." in loss else convention
    if "." in loss and (found := as_binary(convention, user_loss(loss), outputs)):
        return found
    if loss != "cross_entropy":
        raise UserError(
            f"{name} has one output for two classes, and train.loss={loss} is no loss of one "
            "output and a label 0 or 1. Remove train.loss for a logit, or name such a loss, as "
            "torch.nn.BCEWithLogitsLoss and torch.nn.MSELoss are."
        )
    if _ends_in_sigmoid(outputs):
        raise UserError(
            f"{name} ends in a sigmoid, and the default loss takes a logit. Remove the sigmoid, or "
            "add train.loss=torch.nn.BCELoss."
        )
    return replace(convention, binary=Binary(tuple(outputs.shape[1:])))


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    node = outputs.grad_fn
    while node and node.name().startswith(("Squeeze", "Unsqueeze", "View", "Select")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _outputs_offered(config: Config, dataset: Dataset) -> int:
    """One for each class or target, but only one in all if the loss takes no more."""
    if len(dataset.classes) == 2 and "." in (name := config.train.loss):
        return 1 if _needs_one_output(name, user_object(name, "train.loss")) else 2
    return dataset.num_outputs


@cache
def _needs_one_output(name: str, loaded: object) -> bool:
    """`loaded` is here only so that the cache notices an edit."""
    with fixed_seed(0), torch.device("cpu"):  # a model is sized on the meta device
        return needs_one_output(user_loss(name))


def _several_inputs(dataset: Dataset) -> dict[str, tuple[int, ...]]:
    """Their shapes by name, or {} if there is only one."""
    return dataset.layout.shapes if dataset.layout and len(dataset.layout.fields) > 1 else {}


def _check_inputs(config: Config, dataset: Dataset) -> None:
    """Raise an error unless a built-in model can take the data's inputs."""
    name = model_name(config)
    if _several_inputs(dataset):
        raise UserError(
            f"The data has the inputs {dataset.layout}, and {name} takes one tensor. Use "
            "model=custom, or give the data one input."
        )
    if not (_embeds_tokens(config) or dataset.x.is_floating_point()):
        raise UserError(
            f"The inputs are integer tokens, and {name} takes numbers. Use model=transformer or "
            "model=custom with an embedding, or add data.standardize=true to read them as numbers."
        )


def _embeds_tokens(config: Config) -> bool:
    return config.model["name"] == "transformer"


def _vocabulary(dataset: Dataset) -> int:
    """How many rows an embedding of the data's tokens needs."""
    if dataset.x.dtype != torch.int64:
        raise UserError(
            "model=transformer takes integer tokens, and the inputs are numbers. Use data=modular "
            "or tokens of your own without data.standardize, or choose another model."
        )
    low, high = dataset.token_range
    if low < 0 or high >= _MAX_VOCABULARY:
        raise UserError(
            f"model=transformer takes tokens from 0 to {_MAX_VOCABULARY - 1:,}, and the data has "
            f"{low if low < 0 else high:,}. Number the tokens from 0."
        )
    return high + 1


def _target(config: Config) -> str:
    if not config.model.get("_target_"):
        raise UserError(
            "model=custom needs the model's class. Add model._target_=my_nets.Net for the class "
            "Net in the file my_nets.py."
        )
    return str(config.model["_target_"])


def _constructor(config: Config) -> Callable[..., Any]:
    target = _target(config)
    if is_custom(config):
        return user_object(target, "model._target_")
    if not target.startswith("gapscope.models."):
        raise UserError(f"model._target_={target} is a model of your own. Add model=custom.")
    return get_object(target)


def _check_arguments(constructor: Callable[..., Any], given: Mapping[str, Any], name: str) -> None:
    """Raise an error for a `model.` key that the constructor lacks, or one that it needs."""
    parameters = inspect.signature(constructor).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [p.name for p in named]
    # A class without a constructor of its own inherits nn.Module's, which pretends to take any.
    inherited = getattr(constructor, "__init__", None) is nn.Module.__init__
    if inherited or not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in given:
            if key not in names:
                free = [each for each in names if each not in ("input_shape", "num_outputs")]
                hint = nearest(key, free) if free else "It takes none."
                raise UserError(f"model.{key} is not an argument of {name}. {hint}")
    if missing := [p.name for p in named if p.default is p.empty and p.name not in given]:
        raise UserError(
            f"{name} needs {' and '.join(missing)}. Add "
            f"{' '.join(f'model.{key}=VALUE' for key in missing)}. Only arguments called "
            "input_shape and num_outputs are filled in from the data."
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
