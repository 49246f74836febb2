"""From a config to its `Regularizers`: what fits the data, and trials of a user's function."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...models.blocks import Dropout
from ..config.schema import AUGMENTATIONS, Config, augmentation_function
from ..data.dataset import Dataset
from ..engine.attributes import copy_module
from ..engine.network import Loss, Mask, Network
from ..engine.regularizers import Regularizers, UserAugmentation
from ..engine.rng import fixed_seed, stream
from ..engine.survey import survey
from ..store.record import Fingerprints
from ..support.errors import UserError
from ..support.importing import explain, user_object
from .fingerprints import summary
from .model import trial_rows

# A function that mixes one batch in ten escapes this many trials about once in a thousand.
_TRIALS = 64
# The trials of a larger batch take only this many examples, after the first.
_LARGEST_TRIAL = 512


def build_regularizers(config: Config, dataset: Dataset, device: torch.device) -> Regularizers:
    """The run's regularizers, or an error for one that the data does not allow."""
    train, classes = config.train, len(dataset.classes)
    if train.label_smoothing and not classes:
        raise UserError(
            "train.label_smoothing needs classes, but the task is regression. Remove it, or add "
            "noise to the targets in a function of your own: train.augment=my_module.function."
        )
    if train.mixup and not dataset.is_continuous:
        raise UserError(
            "train.mixup averages inputs, and these hold integers such as tokens. Remove it, or "
            "mix what can be mixed in a function of your own: train.augment=my_module.function."
        )
    is_image = len(dataset.input_shape) == 3 and dataset.x.is_floating_point()
    for name in train.augment:
        if name in AUGMENTATIONS and not is_image:
            raise UserError(
                f"train.augment={name} needs images: floats of shape (channels, height, width). "
                f"These inputs have the shape {dataset.input_shape}. Give the data as images, or "
                "name a function of your own: train.augment=my_module.function."
            )
    steps = [name if name in AUGMENTATIONS else _function(name, dataset) for name in train.augment]
    fill = dataset.raw_zero.to(device) if "crop" in steps else None
    size = int(train.batch_size)
    return Regularizers(tuple(steps), train.mixup, train.label_smoothing, classes, size, fill)


def _function(name: str, dataset: Dataset) -> UserAugmentation:
    function = user_object(name, "train.augment")
    if isinstance(function, type):
        try:
            with fixed_seed(0):
                function = function()
        except Exception as error:
            raise UserError(
                f"Building train.augment={name} raised {explain(error)} Give its arguments "
                "defaults, or name an instance of it."
            ) from error
    return UserAugmentation(name, function, len(dataset.classes), dataset.unpacked, dataset.packed)


@torch.no_grad()
def augmentation_mixes(config: Config, dataset: Dataset) -> bool:
    """Whether the user's function makes an example depend on the rest of its batch.

    Each trial replaces a random half of a batch and repeats the draws. Any change in the other half
    counts, however small. It raises an error if the function fails, or does not repeat itself.
    """
    if not (name := augmentation_function(config)):
        return False
    function, size = _function(name, dataset), int(config.train.batch_size)
    with fixed_seed(0):
        for trial in range(_TRIALS):
            batch, other = (_trial_batch(dataset, size, trial, each) for each in (0, 1))
            kept = stream("kept in trial", trial).permutation(size)[: size // 2 or 1].tolist()
            for own, replaced in zip(batch, other, strict=True):
                replaced[kept] = own[kept]
            # The second call has the other batch, and the third repeats the first.
            calls = [torch.stack(each) for each in zip(batch, other, batch, strict=True)]
            found = function(calls[0], calls[1], [trial] * 3)
            _check_trial(name, *found, dataset)
            if not all(torch.equal(each[0, kept], each[1, kept]) for each in found):
                return True
            size = min(size, _LARGEST_TRIAL)
    return False


def _trial_batch(dataset: Dataset, size: int, *place: int) -> tuple[Tensor, Tensor]:
    """Copies of the pool's `trial_rows`, which no twin leaves out, with labels of any class."""
    generator = stream("trial batch", *place)
    rows = torch.from_numpy(generator.choice(trial_rows(len(dataset.x)), size))
    if not dataset.classes:
        return dataset.x[rows], dataset.y[rows]
    return dataset.x[rows], torch.from_numpy(generator.integers(len(dataset.classes), size=size))


def _check_trial(name: str, x: Tensor, y: Tensor, dataset: Dataset) -> None:
    """`x` and `y` are the results of three calls, of which the last repeats the first."""
    if not (x.isfinite().all() and y.isfinite().all()):
        raise UserError(
            f"train.augment={name} returns values that are not finite. Its inputs may be "
            "standardized, and so negative. Allow for that, or set data.standardize=false."
        )
    if (classes := len(dataset.classes)) and not _are_labels(y, classes):
        raise UserError(
            f"train.augment={name} returns labels that are neither classes from 0 to {classes - 1} "
            "nor shares of them. Soft labels must not be negative, and each must add up to 1."
        )
    if not (torch.equal(x[0], x[2]) and torch.equal(y[0], y[2])):
        raise UserError(
            f"train.augment={name} gave two results for one batch and seed, so its runs could not "
            "be repeated or resumed. Keep no state or generator in it: draw with torch.rand, "
            "np.random.rand or random.random and their like, which are seeded before each call."
        )


def _are_labels(y: Tensor, classes: int) -> bool:
    too_large = (y.sum(-1) - 1).abs() > 1e-2 if y.is_floating_point() else y >= classes
    return not ((y < 0).any() or too_large.any())


@torch.no_grad()
def augmentation_fingerprints(config: Config, dataset: Dataset) -> Fingerprints:
    """What the user's function makes of fixed batches. It may read more than its source shows."""
    if not (name := augmentation_function(config)):
        return {}
    function, size = _function(name, dataset), int(config.train.batch_size)
    with fixed_seed(0), suppress(UserError):  # `augmentation_mixes` names its faults
        x, y = (torch.stack([each] * 4) for each in _trial_batch(dataset, size, 0, 0))
        return {"augmented examples": summary(function(x, y, range(4)))}
    return {}


def survey_built_in(module: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Network:
    """`survey` for a built-in model, whose dropout layers take the engine's masks.

    A pass with its masks given draws nothing, so the backend is that of the model without dropout.
    """
    names = [name for name, layer in module.named_modules() if isinstance(layer, Dropout)]
    if not names:
        return survey(module, loss, x, y)
    masks, watched, quiet = {}, copy_module(module).eval(), copy_module(module)
    for name in names:

        def note(layer: Dropout, inputs: tuple[Tensor], name: str = name) -> None:
            masks[f"{name}.mask"] = Mask(inputs[0].shape[1:], layer.p)

        watched.get_submodule(name).register_forward_pre_hook(note)
        quiet.get_submodule(name).p = 0.0  # type: ignore[assignment]
    with torch.no_grad():
        watched(x)
    network = survey(quiet, loss, x, y)
    kept = network.traits.activations + 2 * sum(mask.shape.numel() for mask in masks.values())
    return type(network)(module, loss, replace(network.traits, masks=masks, activations=kept))
