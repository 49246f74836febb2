import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from gapscope.analysis.figures import render
from gapscope.analysis.figures.papers import FIGURES
from gapscope.pipeline import cli, figures, load, run
from gapscope.pipeline.config.compose import compose_sweep
from shortcuts import save_in_full, save_thumbnail

STAND_INS = [f"stand_in.{name}=digits" for name in ("mnist", "cifar10", "cifar100", "svhn")]
COMMON = ["data.n_test=50", "train.epochs=2", "analysis.bootstrap=0", *STAND_INS]
DONG = ["data.n_train=40", "train.batch_size=10", "model.width=3", "probes.hessian.vectors=2"]
TAN = ["data.n_train=32", "train.batch_size=8", "model.width=2", "seeds=2", "data.resize=2"]
SHORT = "probes.gradient_series.steps=2"
SIZES, RATES, BATCHES = "data.n_train=16,32", "optimizer.lr=0.01,0.03", "train.batch_size=8,16"
NIN = [SHORT, "model.width=2,3,4", "model.depth=1"]
GAP_AND_BOUND = {"error_gap", "bound_fbm"}
INFORMATION = {"loss_gap", "bound_logdet", "bound_variance"}
KERNEL = {"bound_kernel_steps", "bound_kernel_weights", "info_logdet"}
# Each experiment's overrides, and measures that its figure must have values for.
TINY = {
    "dong_fig1": ([], {"loss_gap", "bound_kernel_steps", "bound_variance"}),
    "dong_fig2": (["seeds=10"], INFORMATION | KERNEL),
    "dong_fig3": (["optimizer=sgld"], INFORMATION | KERNEL),
    "dong_fig4": (["data.label_noise=0,0.4"], INFORMATION | {"bound_variance / bound_logdet"}),
    "dong_fig5": (["seeds=10"], {"info_kernel_weights", "loss_gap"}),
    "dong_fig6": (["data.label_noise=0.4"], INFORMATION),
    "dong_fig7": (["model.width=3,4"], INFORMATION),
    "tan_fig1": ([], {"position"}),
    "tan_fig2": (
        [SIZES, "data.resize=8", "model.width=32", "train.epochs=60", "optimizer.lr=0.1"],
        GAP_AND_BOUND | {"bartlett_2002", "bartlett_2017", "neyshabur_2018", "neyshabur_2019"},
    ),
    "tan_fig3": ([SHORT, SIZES], GAP_AND_BOUND),
    "tan_fig4": (["probes.frozen_series.steps=2"], {"hurst"}),
    "tan_fig5": (NIN, GAP_AND_BOUND | {"params", "log_prod_of_spec"}),
    "tan_fig6": ([SHORT, RATES], GAP_AND_BOUND),
    "tan_fig7": ([SHORT, BATCHES], GAP_AND_BOUND),
    "tan_fig8": ([SHORT, "optimizer.lr=0.01", "optimizer.weight_decay=0"], GAP_AND_BOUND),
    "tan_fig9": (
        [SIZES, "model.width=64", "probes.projections.steps=256"],
        {"bg_index", "pl_alpha", "hurst"},
    ),
    "tan_fig10": ([], {"hurst"}),
    "tan_fig11": ([SHORT], GAP_AND_BOUND),
    "tan_fig12": ([SHORT, "optimizer.lr=0.01"], GAP_AND_BOUND),
    "tan_fig13": ([SHORT], GAP_AND_BOUND),
    "tan_fig14": (NIN, GAP_AND_BOUND),
    "tan_fig15": (NIN, GAP_AND_BOUND),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def draw(name, store):
    tiny = [*COMMON, *(DONG if name.startswith("dong") else TAN), *TINY[name][0]]
    run([f"experiment={name}", f"store={store}", "out=study", *(tiny * (name != "tan_fig1"))])
    return pd.read_csv(f"study/figures/{name}.csv")


@pytest.mark.parametrize("name", FIGURES)
def test_every_figure_is_drawn_from_a_tiny_run(name, store, monkeypatch):
    def save(chart, *paths):
        (save_in_full if chart.name == name else save_thumbnail)(chart, *paths)

    monkeypatch.setattr(render, "save", save)
    numbers = draw(name, store)
    assert set(numbers.measure[numbers.y.notna()]) >= TINY[name][1]
    by_recipe = numbers.measure.isin(["bound_fbm", "bound_kernel_steps", "bound_kernel_weights"])
    assert (numbers.variant[by_recipe] == "published").all()
    assert Path(f"study/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert Path(f"study/figures/{name}.png").read_bytes().startswith(b"\x89PNG")
    on_images = FIGURES[name].data not in ((), ("synthetic",))
    assert ("(stand-in data)" in Path("study/report.html").read_text("utf-8")) == on_images


def test_all_coordinates_give_the_hurst_exponent_of_the_summary(store):
    last = draw("tan_fig10", store).groupby("variant").y.last()
    summary = load("study").summary.query("measure == 'hurst'").set_index("variant")
    assert last.to_dict() == pytest.approx(summary["mean"].to_dict(), abs=1e-4)


def test_a_figure_that_lacks_its_data_fails_without_stopping_the_next(capsys):
    only = ["--only", "dong_fig6", "--only", "tan_fig1", "--out", 'it\'s "my" folder']
    assert figures.main([*only, "stand_in.cifar10=absent"]) == 1
    assert "not completed: dong_fig6." in capsys.readouterr().err
    assert Path('it\'s "my" folder/tan_fig1/figures/tan_fig1.pdf').exists()


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
def test_make_passes_paths_to_hydra_whole():
    out, data = "my out, 'a' \"b\"", "data (2); $x=1"
    rules = Path(__file__).parents[3] / "figures.mk"
    variables = [f"OUT={out}", f"DATA={data}", "SCALE=paper", "ARGS=seeds=2 train.epochs=3"]
    command = ["make", "-s", "-f", rules, "dong-fig2", r"GAPSCOPE=printf '%s\n'", *variables]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    config = compose_sweep(words[2:]).configs[0]
    assert (words[:2], config.origins) == (["run", "-m"], ["dong_fig2:paper"])
    assert (config.out, config.data.root, config.seeds, config.train.epochs) == (out, data, 2, 3)


def test_two_experiments_in_one_study_each_draw_their_own_runs():
    tiny = ["stand_in.mnist=digits", "data.n_train=50", "data.resize=8", "data.n_test=50"]
    tiny += ["train.epochs=1", "seeds=2", "out=both"]
    assert cli.main(["run", "-m", "experiment=dong_fig4,dong_fig7", *tiny]) == 0
    noise, width = (Path(f"both/figures/dong_fig{n}.csv").read_text("utf-8") for n in (4, 7))
    assert "label noise" in noise and "width" not in noise
    assert "width" in width and "label noise" not in width
