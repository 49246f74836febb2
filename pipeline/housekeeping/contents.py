"""What a record holds, in words, when no study is left to tell. It imports no pandas."""

from contextlib import suppress

import yaml

from ...analysis.key_values import setting
from ...analysis.wording import seeds_named
from ..config.schema import Config, flatten
from ..store.layout import RunFolder
from ..support.files import DamagedFile, reading

_GROUPS = ("data", "model", "optimizer", "train")
# Keys that every record has a value for, and that hardly help to recognize one.
_UNSHOWN = ("data.root", "data.n_test", "data.task", "data.standardize")
# Ten times as fast, where PyYAML was built with it.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def contents_of(record: RunFolder) -> str:
    """Its seeds, and its training keys that are not at their defaults."""
    if not record.config.exists():
        recorded = record.manifest.exists()
        return "from a Recorder, so only your loop can make it again" if recorded else "not started"
    with suppress(DamagedFile), reading(record.config):
        config = yaml.load(record.config.read_bytes(), _LOADER)
        default, words = Config(), []
        for group in _GROUPS:
            keys, usual = flatten(config[group], f"{group}."), getattr(default, group)
            words.append(f"{group}={keys.pop(f'{group}.name')}" if group != "train" else "")
            if group == "model" and config[group]["name"] != "custom":
                del keys["model._target_"]
            for key, value in keys.items():
                normal = getattr(usual, key.partition(".")[2], None)
                normal = list(normal) if isinstance(normal, tuple) else normal
                if key not in _UNSHOWN and value != normal:
                    words.append(f"{key}={setting(value)}")
        seeds = range(config["first_seed"], config["first_seed"] + config["seeds"])
        return f"{seeds_named(list(seeds))} of {' '.join(filter(None, words))}"
    return "its config.yaml cannot be read"
