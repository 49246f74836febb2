"""From a command's overrides to the configs of its sweep.

Hydra takes about 70 ms to compose a config, which is too slow for thousands of runs. So there is no
`@hydra.main`: Hydra's loader composes once for each choice of config groups, and the swept values
are then set on that result.

From weakest to strongest, a value comes from the schema, a group's file, the site file, the task,
the experiment, those two's `quick:` or `medium:` blocks (under that `scale`), and the command line.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import IConfigRepository
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from ..support.errors import UserError, nearest
from .choices import GROUPS, with_keys_that_apply
from .schema import (
    BUILT_IN,
    KEYS_OF_ANY_DATA,
    KEYS_OF_ANY_OPTIMIZER,
    Config,
    DataConfig,
    OptimizerConfig,
    flatten,
    from_dict,
)

MAX_RUNS = 20_000
# Each has a block of its name in the files. `scale=paper` applies none.
SMALLER_SCALES = ("quick", "medium")
SITE_FOLDER = Path("~/.config/gapscope")
# The groups in config.yaml's defaults list that are not keys of `Config`.
_OTHER_DEFAULTS = ("experiment", "regularizer", "scale", "site", "task")
# `${gapscope.default:X}` resolves to X. It marks X as a default, where a plain X would count as
# chosen by the user: see `Config.noise_var_fixed`.
_DEFAULT = "${gapscope.default:"
_DEFAULT_NOISE_VAR: Any = f"{_DEFAULT}{OptimizerConfig.noise_var}}}"
# For the typed groups that may be the user's own, the keys that do not go to the user's code.
_COMMON_KEYS = {"data": KEYS_OF_ANY_DATA, "optimizer": KEYS_OF_ANY_OPTIMIZER}
# The keys whose value is a list of names.
_LISTS = ("measures", "plugins", "train.augment")


@dataclass(frozen=True)
class SweptKey:
    """One override: a key, the values that it takes, and its `text` as it was written."""

    key: str
    values: list[Any]
    text: str


# One value for each of several keys.
_Choice = list[tuple[SweptKey, Any]]


@dataclass(frozen=True)
class Sweep:
    """The configs that a command asks for, before any check against the data."""

    configs: list[Config]
    # Each key on the command line, with its number of values.
    typed: dict[str, int]


class _UnknownKey(UserError):
    """The chosen groups have no such key."""


def compose_sweep(
    overrides: Sequence[str], multirun: bool = True, config_dir: str | None = None
) -> Sweep:
    """Expand `overrides`, and the grids of the experiments that they name."""
    composer = _Composer(config_dir)
    typed = parse_axes(overrides, composer.loader)
    for axis in typed.values():
        if len(axis.values) > 1 and not multirun:
            other = f"If the commas are part of one value, quote it twice: \"{axis.key}='a,b'\"."
            if axis.key in (*_LISTS, "optimizer.betas"):
                other = f"For one list, write '{axis.key}=[{','.join(map(str, axis.values))}]'."
            raise UserError(
                f"'{axis.text}' gives {axis.key} several values. Add -m to run each of them. "
                + other
            )
    configs = _with_stand_ins(composer.configs(list(composer.expand(typed))))
    return Sweep(configs, {key: len(axis.values) for key, axis in typed.items()})


def config_groups(config_dir: str | None = None) -> dict[str, list[str]]:
    """The groups that a user chooses from, with their options."""
    composer = _Composer(config_dir)
    return {group: composer.options(group) for group in sorted(composer.groups)}


def parse_axes(overrides: Sequence[str], loader: ConfigLoader | None = None) -> dict[str, SweptKey]:
    """The overrides by key. The last one wins where a key is given twice."""
    parser = OverridesParser.create(config_loader=loader)
    axes = {}
    for text in overrides:
        try:
            override = parser.parse_overrides([text])[0]
        except HydraException as error:
            key, _, value = text.partition("=")
            raise UserError(
                f"Cannot read the override '{text}'. Overrides have the form KEY=VALUE, and a "
                "value with spaces, commas, brackets or '=' needs two pairs of quotes: "
                f"\"{key}='{value or 'VALUE'}'\"."
            ) from error
        key = override.key_or_group
        axes[key] = SweptKey(key, _values(override, text), text)
    return axes


def _values(override: Override, text: str) -> list[Any]:
    if not override.is_sweep_override():
        return [override.value()]
    if not override.is_discrete_sweep():
        raise UserError(f"'{text}' is not a finite sweep. List the values, or use range().")
    values = list(itertools.islice(override.sweep_iterator(), MAX_RUNS + 1))
    if not values:
        raise UserError(
            f"'{text}' has no values, so there is nothing to run. A range leaves out its end: "
            "range(1,4) gives 1, 2 and 3."
        )
    return [Override._convert_value(value) for value in values]


def set_value(config: DictConfig, key: str, value: Any) -> None:
    """Set a dotted key, or raise an error that offers the nearest key or the right type."""
    # A custom group takes any key. It is checked against the signature of its target later.
    group, _, rest = key.partition(".")
    free = group in GROUPS and OmegaConf.select(config, f"{group}.name") == "custom"
    if free and group in _COMMON_KEYS and rest and _is_argument(group, rest.partition(".")[0]):
        key = f"{group}.arguments.{rest}"
    known = _keys(config)
    if not free and key not in known and not _below_mapping(config, key):
        raise _UnknownKey(f"There is no config key '{key}'. {_hint(key, known)}")
    if key == "train.augment" and value in (None, "none"):
        value = []
    if key in _LISTS and isinstance(value, str):
        value = [value]
    if key == "optimizer.betas" and not isinstance(value, list):
        raise UserError("optimizer.betas takes a list, as in 'optimizer.betas=[0.9,0.999]'.")
    if key == "analysis.baseline" and isinstance(value, list):  # it is kept as one text
        value = f"[{','.join(map(str, value))}]"
    try:
        OmegaConf.update(config, key, value, force_add=free or key not in known)
    except (OmegaConfBaseException, ValueError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise UserError(
            f"{key} cannot be {value!r}: {reason}. `gapscope run --help` lists each key with a "
            "valid value."
        ) from error


def _is_argument(group: str, key: str) -> bool:
    """Whether `GROUP.KEY` goes to the user's code, if the group is `custom`."""
    return key not in (*_COMMON_KEYS[group], "arguments")


def _keys(config: DictConfig) -> set[str]:
    values: Any = OmegaConf.to_container(config)
    leaves = set(flatten(values))
    return leaves | {leaf.rpartition(".")[0] for leaf in leaves} - {""}


def _below_mapping(config: DictConfig, key: str) -> bool:
    """Whether `key` is an entry of a free-form mapping, such as extra sbatch options."""
    parent = key.rpartition(".")[0]
    if parent in ("", "model") or not isinstance(OmegaConf.select(config, parent), DictConfig):
        return False
    return OmegaConf.get_type(OmegaConf.select(config, parent)) is dict


def _hint(key: str, known: set[str]) -> str:
    leaf = key.rpartition(".")[2]
    same_leaf = sorted(other for other in known if other.rpartition(".")[2] == leaf)
    if same_leaf:
        return f"Did you mean '{same_leaf[0]}'?"
    group = key.partition(".")[0]
    siblings = [other for other in known if other.startswith(f"{group}.")]
    return nearest(key, siblings or [*known, "experiment", "scale"])


@dataclass
class _ConfigFile(Config):
    """What a config file may hold. The scales' blocks are gone before a `Config` is made."""

    # Only the keys that the files give, since a custom group takes any and gets no defaults.
    data: dict[str, Any] = field(default_factory=dict)  # type: ignore[assignment]
    optimizer: dict[str, Any] = field(default_factory=dict)  # type: ignore[assignment]
    quick: dict[str, Any] = field(default_factory=dict)
    medium: dict[str, Any] = field(default_factory=dict)


class _Loader(ConfigLoaderImpl):
    """Hydra's loader, which also applies the blocks named after the chosen scale."""

    def _compose_config_from_defaults_list(
        self, defaults: list[ResultDefault], repo: IConfigRepository
    ) -> DictConfig:
        """Hydra calls this to merge the files, before it applies the command line."""
        config = super()._compose_config_from_defaults_list(defaults, repo)
        for scale in SMALLER_SCALES:
            block = config[scale]
            with open_dict(config):
                del config[scale]
            if any(default.config_path == f"scale/{scale}" for default in defaults):
                config.merge_with(block)
        _give_type(config, "data", DataConfig())
        _give_type(config, "optimizer", OptimizerConfig(noise_var=_DEFAULT_NOISE_VAR))
        return config


def _give_type(config: DictConfig, group: str, defaults: DataConfig | OptimizerConfig) -> None:
    """Put `defaults`, with the files' values, in the place of a group's free mapping."""
    given: Any = OmegaConf.to_container(config[group])
    if given.get("name") == "custom":
        arguments = {key: given.pop(key) for key in list(given) if _is_argument(group, key)}
        given["arguments"] = arguments | given.get("arguments", {})
    typed = OmegaConf.merge(defaults, given)
    with open_dict(config):
        del config[group]
        config[group] = typed


class _Composer:
    """Composes the configs of one command, and keeps what Hydra composed for each choice of groups.

    It leaves `GlobalHydra` alone, so it works inside a user's own Hydra app. It does add to two
    global registries: `gapscope_schema` to Hydra's ConfigStore, and the resolvers `tenths` and
    `gapscope.default` to OmegaConf.
    """

    def __init__(self, config_dir: str | None) -> None:
        if "gapscope_schema.yaml" not in (store := ConfigStore.instance()).repo:
            store.store(name="gapscope_schema", node=_ConfigFile())
        OmegaConf.register_new_resolver("tenths", _tenths, replace=True)
        OmegaConf.register_new_resolver("gapscope.default", lambda value: value, replace=True)
        path = create_config_search_path("pkg://gapscope.conf")
        if SITE_FOLDER.expanduser().is_dir():
            path.prepend("site", f"file://{SITE_FOLDER.expanduser()}")
        if config_dir is not None:
            if not Path(config_dir).is_dir():
                raise UserError(f"--config-dir {config_dir} is not a folder. Check the path.")
            path.prepend("command-line", f"file://{Path(config_dir).resolve()}")
        self.loader = _Loader(path)
        # The loader's method of this name copies the whole repository first.
        self.options = cache(self.loader.repository.get_group_options)
        self.groups = set(self.options("", ObjectType.GROUP)) - {"hydra", "__pycache__"}
        self.composed: dict[tuple[str, ...], tuple[DictConfig, dict[str, SweptKey]]] = {}
        self.applied: dict[int, dict[str, Any]] = {}
        self.unknown: dict[str, _UnknownKey] = {}

    def expand(self, typed: dict[str, SweptKey]) -> Iterator[_Choice]:
        """Each run's choice. A key on the command line replaces that axis of an experiment."""
        _check_size(list(typed.values()), 0)
        groups = [axis for axis in typed.values() if self._for_hydra(axis)]
        count = 0
        for group_choice in self._group_choices(groups):
            grid = self._compose(group_choice)[1]
            rest = [a for key, a in grid.items() if key not in typed and not self._for_hydra(a)]
            rest += [axis for axis in typed.values() if not self._for_hydra(axis)]
            count = _check_size(rest, count)
            for choice in _product(rest):
                yield group_choice + choice

    def configs(self, choices: list[_Choice]) -> list[Config]:
        """The runs' configs. A key of a group goes to those of the group's choices that have it."""
        has_custom = any(a.key == "model" and v == "custom" for each in choices for a, v in each)
        configs = [self._config(choice, has_custom) for choice in choices]
        for key, error in self.unknown.items():
            if not any(key in applied for applied in self.applied.values()):
                raise error
        # The values of a key that a choice lacks make one run of it.
        return list({repr(each): each for each in with_keys_that_apply(configs)}.values())

    def _config(self, choice: _Choice, has_custom_model: bool) -> Config:
        composed = self._compose([pair for pair in choice if self._for_hydra(pair[0])])[0]
        # Every run that shares `composed` sets the same keys, so it needs no copy between them.
        applied = self.applied.setdefault(id(composed), {})
        for axis, value in choice:
            if self._for_hydra(axis) or applied.get(axis.key) == repr(value):
                continue
            # A built-in model has a `_target_` too, which the user's must not replace.
            if (
                axis.key == "model._target_"
                and has_custom_model
                and composed.model.name != "custom"
            ):
                continue
            try:
                set_value(composed, axis.key, value)
                applied[axis.key] = repr(value)
            except _UnknownKey as error:
                if axis.key.partition(".")[0] not in GROUPS:
                    raise
                self.unknown.setdefault(axis.key, error)
        try:
            values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            raise UserError(_one_paragraph(error)) from error
        groups = {axis.key: value for axis, value in choice}
        experiment, scale = groups.get("experiment"), groups.get("scale", "quick")
        values["origins"] = [f"{experiment}:{scale}"] if experiment else []
        optimizer: Any = OmegaConf.to_container(composed.optimizer)
        if not str(optimizer.get("noise_var", _DEFAULT)).startswith(_DEFAULT):
            values["noise_var_fixed"] = True
        return from_dict(Config, values)

    def _group_choices(self, typed: list[SweptKey]) -> Iterator[_Choice]:
        """Each choice of the groups that the command line, and then the experiment, sweeps over.

        Groups come first because the experiment's other axes may depend on them, as its sizes
        depend on the task.
        """
        keys = {axis.key for axis in typed}
        for choice in _product(typed):
            grid = self._compose(choice)[1].values()
            for more in _product([a for a in grid if self._for_hydra(a) and a.key not in keys]):
                yield choice + more

    def _for_hydra(self, axis: SweptKey) -> bool:
        """Whether the override chooses a group or deletes a key, so that Hydra must apply it."""
        return axis.key in self.groups or axis.text.startswith("~")

    def _compose(self, choice: _Choice) -> tuple[DictConfig, dict[str, SweptKey]]:
        """The config for a choice of groups, and the axes of its `hydra.sweeper.params`."""
        texts = tuple(self._text(axis, value) for axis, value in choice)
        if texts not in self.composed:
            try:
                composed = self.loader.load_configuration("config", list(texts), RunMode.RUN)
            except (HydraException, OmegaConfBaseException, YAMLError) as error:
                raise UserError(_one_paragraph(error)) from error
            grid = composed.hydra.sweeper.get("params") or {}
            with open_dict(composed):
                del composed["hydra"]
            axes = parse_axes([f"{key}={grid[key]}" for key in grid], self.loader)
            self.composed[texts] = composed, axes
        return self.composed[texts]

    def _text(self, axis: SweptKey, value: Any) -> str:
        """The override that makes this choice, for Hydra."""
        if axis.text.startswith("~"):
            return axis.text
        options = self.options(axis.key, ObjectType.CONFIG)
        if str(value) not in options:
            hint = nearest(str(value), options)
            if (group := axis.key) in GROUPS and "." in str(value):
                hint = f"For code of your own, use {group}=custom {group}._target_={value}."
            elif group == "optimizer":
                hint += " For any other, use optimizer=custom optimizer._target_=torch.optim.NAME."
            raise UserError(f"There is no {axis.key} '{value}'. {hint}")
        in_defaults = axis.key in Config.__annotations__ or axis.key in _OTHER_DEFAULTS
        adds = axis.text.startswith(f"+{axis.key}") and not in_defaults
        return f"{'+' if adds else ''}{axis.key}={value}"


def _tenths(size: int | None) -> str:
    """`${tenths:N}` in a grid: ten equal steps up to N. It is null until a task gives N."""
    return ",".join(str(size * step // 10) for step in range(1, 11)) if size else "null"


def _product(axes: list[SweptKey]) -> Iterator[_Choice]:
    for values in itertools.product(*(axis.values for axis in axes)):
        yield list(zip(axes, values, strict=True))


def _check_size(axes: list[SweptKey], earlier: int) -> int:
    """The sweep's number of runs, once the grid over `axes` is added to the `earlier` ones."""
    count = earlier + math.prod(len(axis.values) for axis in axes)
    if count > MAX_RUNS:
        keys = ", ".join(axis.key for axis in axes if len(axis.values) > 1)
        raise UserError(
            f"The sweep over {keys} has at least {count:,} runs, and the limit is {MAX_RUNS:,}. "
            "Give these keys fewer values, or split the sweep into several commands."
        )
    return count


def _one_paragraph(error: Exception) -> str:
    cause = f" {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"The config could not be composed: {error}{cause}".split())


def _with_stand_ins(configs: list[Config]) -> list[Config]:
    """Apply `stand_in.NAME=OTHER`, which puts other data in the place of a built-in data set.

    Each config keeps only the entry of `stand_in` that it uses.
    Where several data sets would train one model on the same stand-in, only the first does. The
    others would repeat its runs, or ask for sizes that the stand-in may not have.
    """
    first: dict[tuple[str, ...], str] = {}
    kept = []
    for config in configs:
        _check_stand_ins(config.stand_in)
        name = config.data.name
        other = config.stand_in.get(name)
        if other is None:
            kept.append(replace(config, stand_in={}))
        elif first.setdefault((other, config.model["name"], *config.origins), name) == name:
            reader = "npz" if other.endswith(".npz") else "folder"
            keys = {"name": other} if other in BUILT_IN else {"name": reader, "path": other}
            data = replace(config.data, **keys)  # type: ignore[arg-type]
            kept.append(replace(config, data=data, stand_in={name: other}))
    return kept


def _check_stand_ins(stand_ins: dict[str, str]) -> None:
    for name, other in stand_ins.items():
        if name not in BUILT_IN:
            raise UserError(f"stand_in.{name} names no built-in data. {nearest(name, BUILT_IN)}")
        if not other:
            raise UserError(
                f"stand_in.{name} is empty. Set it to a folder of images, an .npz file or the "
                "name of a built-in data set."
            )
