"""Run workloads and print each ratio. docs/performance.md describes them."""

import argparse
import json
import os
import platform
from functools import partial

import threadpoolctl
import torch
from gapscope.pipeline.builders.setup import choose_device

from . import (
    calibration,
    certificates,
    commands,
    default_run,
    large_store,
    library,
    methods,
    ranking,
    recording,
    report_page,
    timing,
    training,
    validity,
    wide,
)

_SIZES = ["data.n_train=5000", "optimizer.lr=0.01", "train.batch_size=50"]
_DONG = [*_SIZES, "optimizer=sgld", "optimizer.noise_var=1e-5", "measures=[information,kernel]"]
_DEFAULT = ("A", "A-sgd", "B", "C", "D", "E")
_OTHERS = (
    *(
        "B-short",
        "default",
        "slurm",
        "families",
        "methods",
        "wide",
        "recorder",
        "growth",
        "large-store",
    ),
    "page",
    *("certificates", "calibration", "validity", "ranking-verdicts", "ranking-cost"),
)


def _training_workloads(cifar: list[str], gpu: bool) -> dict[str, list[str]]:
    a = ["data=mnist", "data.resize=14", "model=mlp", "model.width=128", "model.depth=1"]
    a += ["train.epochs=100", "seeds=100"]
    b = [*cifar, "data.resize=16", "model=cnn", *_DONG]
    c = [*cifar, "model=resnet18", "train.batch_size=64", "seeds=3", "measures=[trajectory]"]
    # On a CPU, B has a fifth of the seeds and half the steps. C has an eighth of the width, and a
    # tenth of the examples and of the further steps.
    small = ["model.width=8", "data.n_train=5000", "data.n_test=1000"]
    small += ["probes.gradient_series.steps=102", "probes.frozen_series.steps=100"]
    return {
        "A": [*a, *_DONG],
        "A-sgd": [*a, *_SIZES, "optimizer=sgd", "measures=[]"],
        "B": [*b, *(["train.epochs=100", "seeds=100"] if gpu else ["train.epochs=50", "seeds=20"])],
        "B-short": [*b, "train.epochs=10", "seeds=20"],
        "C": [*c, "train.epochs=20", *(["data.n_train=50000"] if gpu else small)],
    }


def _describe_limits(device: torch.device) -> None:
    kernels = {each.get("architecture") for each in threadpoolctl.threadpool_info()} - {None}
    print(f"Matrix products run at {timing.product_rate(device) / 1e9:,.0f} GFLOP/s", end=", ")
    print(f"and memory is read at {timing.bandwidth(device) / 1e9:,.0f} GB/s.")
    print(f"OpenBLAS's kernels: {', '.join(kernels) or 'none'}.")


def main() -> None:
    parser = argparse.ArgumentParser("make bench ARGS=", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        help=f"of {', '.join(_DEFAULT)} (the default), {', '.join(_OTHERS)}",
    )
    parser.add_argument(
        "--only", help="for a workload with named cases, those whose name contains this"
    )
    parser.add_argument(
        "--length", type=float, default=1.0, help="for methods, a factor on the number of steps"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cifar-folder", help="a folder of CIFAR-10 images, instead of a download")
    parser.add_argument(
        "--release", help="for default, a folder with another release's source as gapscope/"
    )
    arguments = parser.parse_args()
    cifar = ["data=cifar10"]
    if arguments.cifar_folder:
        path = os.path.abspath(arguments.cifar_folder)  # noqa: PTH100
        cifar = ["data=folder", f"data.path={json.dumps(path, ensure_ascii=False)}"]
    gpu, repeats = torch.cuda.is_available(), arguments.repeats
    device = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU cores"
    print(f"{device}, {platform.machine()}, torch {torch.__version__}, {repeats} repeats.")
    _describe_limits(choose_device("auto"))
    print("The plain and BackPACK loops are timed on one seed for a few seconds, and scaled up.")
    workloads = {
        name: partial(training.compare, overrides, repeats, jax=name.startswith("A"))
        for name, overrides in _training_workloads(cifar, gpu).items()
    }
    workloads |= {
        "D": lambda: library.hurst_exponents(repeats),
        "E": lambda: commands.local_pool(repeats),
        "default": lambda: default_run.compare(repeats, arguments.release),
        "slurm": commands.submission,
        "families": training.family_costs,
        "methods": lambda: methods.compare(arguments.only, arguments.length),
        "wide": lambda: wide.compare(arguments.only),
        "recorder": recording.compare,
        "growth": commands.growth,
        "large-store": lambda: large_store.compare(repeats),
        "page": lambda: report_page.compare(repeats),
        "certificates": lambda: certificates.compare(arguments.only),
        "calibration": lambda: calibration.compare(arguments.only),
        "validity": lambda: validity.compare(arguments.only),
        "ranking-verdicts": ranking.calibration,
        "ranking-cost": ranking.cost,
    }
    if unknown := set(arguments.workloads) - set(workloads):
        parser.error(f"unknown workloads {sorted(unknown)}. Choose from {', '.join(workloads)}.")
    for name in arguments.workloads or _DEFAULT:
        print(f"\nWorkload {name}", flush=True)
        workloads[name]()


if __name__ == "__main__":
    main()
