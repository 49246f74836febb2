"""Writing a run's config, its probes' outputs and its manifest."""

import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch
import yaml

from .planning import probe_key, probe_settings
from .probes.guard import Guard
from .store.arrays import progress_entry
from .store.files import FORMAT, replacing, write_json
from .store.job import Job
from .store.layout import RunFolder
from .store.tensors import write_tensors


def write_probe(
    folder: RunFolder, guard: Guard, measured: torch.Tensor, seconds: float, about: dict[str, str]
) -> None:
    """A probe that failed leaves no file, so that the next command tries it again."""
    if guard.failure:
        return
    probe, arrays = guard.probe, guard.probe.arrays | {"measured": measured}
    if guard.obstacle:
        arrays, about = (
            {"measured": torch.zeros_like(measured)},
            about | {"obstacle": guard.obstacle},
        )
    details = {"settings": probe_settings(probe), "version": probe.version, "seconds": seconds}
    write_tensors(folder.probe(probe_key(probe)), arrays, details | about)


def write_config(job: Job) -> None:
    """The keys that made the run, for a reader. The analysis takes its config from the study."""
    kept = ("data", "model", "optimizer", "train", "seeds", "first_seed")
    values = {key: value for key, value in asdict(job.config).items() if key in kept}
    with replacing(job.folder.config, durable=False) as temporary:
        temporary.write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")


def write_manifest(job: Job, device: torch.device, seconds: float) -> None:
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "id": job.id,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": device_name(device),
        "training_seconds": seconds,
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("gapscope", "torch", "numpy")},
        "facts": asdict(job.facts),
        "progress": progress_entry(job.folder),
    }
    write_json(job.folder.manifest, manifest)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
