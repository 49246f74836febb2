"""The kind of each run's loss, in words that are equal only where two runs' losses compare."""

from collections.abc import Sequence
from pathlib import Path

from ..config.schema import RecordedConfig, loss_name
from ..store.job import Job


def loss_kinds_of(jobs: Sequence[Job]) -> list[str]:
    """Each job's loss by name, with whatever tells it from another loss of that name."""
    # A loop's loss is known by its values, so `mse_loss` and `MSELoss` are one.
    known = {job.facts.loss_hash: loss_name(job.config) for job in reversed(jobs)}
    names = [known[j.facts.loss_hash] if j.facts.loss_hash else loss_name(j.config) for j in jobs]
    details = [(_version(job), _targets(job)) for job in jobs]
    seen: dict[tuple[str, int], set[str]] = {}
    for name, parts in zip(names, details, strict=True):
        for place, part in enumerate(parts):
            seen.setdefault((name, place), set()).update({part} - {""})
    return [
        " ".join([name, *(p for place, p in enumerate(parts) if p and len(seen[name, place]) > 1)])
        for name, parts in zip(names, details, strict=True)
    ]


def _version(job: Job) -> str:
    """Of a user's own loss, or "" for a built-in one and where it was not recorded."""
    return job.facts.loss_hash or job.versions.get("train.loss.version", "").partition("-")[0]


def _targets(job: Job) -> str:
    """What the loss is taken on. Raw regression targets have their own unit."""
    data = job.config.data
    if isinstance(job.config, RecordedConfig):
        return ""
    if job.facts.task == "classification":
        return "on classes"
    if data.standardize:
        return "on standardized targets"
    return f"on {data.target or data._target_ or Path(data.path or data.name).name}"
