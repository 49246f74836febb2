from dataclasses import asdict, replace
from functools import cache

import pytest
from gapscope.analysis.figures.papers import FIGURES
from gapscope.pipeline.config.checks import check_config
from gapscope.pipeline.config.compose import compose_sweep, config_groups
from gapscope.pipeline.config.schema import differing, flatten, scales_of
from gapscope.pipeline.support.errors import UserError

SCALES = ["quick", "medium", "paper"]
RUNS_AT_PAPER_SCALE = {
    "dong": [2, 2, 4, 4, 2, 4, 4],
    "tan": [1, 30, 30, 60, 36, 15, 21, 32, 30, 4, 30, 15, 21, 36, 36],
}
MINE = """# @package _global_
defaults: [override /task: dong_mnist]
seeds: 50
hydra: {sweeper: {params: {model.width: "64,128,256"}}}
quick:
  seeds: 2
  hydra: {sweeper: {params: {model.width: "4,8"}}}
medium:
  hydra: {sweeper: {params: {model.width: "16,32"}}}
"""


@cache
def configs(experiment, scale="quick", *overrides):
    return compose_sweep([f"experiment={experiment}", f"scale={scale}", *overrides]).configs


@pytest.mark.parametrize("name", FIGURES)
def test_every_experiment_is_valid_at_every_scale_and_uses_its_papers_data(name):
    for scale in SCALES:
        for config in configs(name, scale):
            check_config(config)
            assert config.train.batch_size <= config.data.n_train
        used = {config.data.name for config in configs(name, scale)}
        assert used == set(FIGURES[name].data or ["synthetic"])
    author, _, number = name.partition("_fig")
    assert len(configs(name, "paper")) == RUNS_AT_PAPER_SCALE[author][int(number) - 1]


@pytest.mark.parametrize("scale", ["quick", "paper"])
@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("dong_fig1", "dong_fig3", 2),
        ("dong_fig5", "dong_fig2", 2),
        ("dong_fig7", "dong_fig4", 1),
        ("tan_fig6", "tan_fig3", 3),
        ("tan_fig7", "tan_fig3", 3),
        ("tan_fig8", "tan_fig3", 1),
        ("tan_fig12", "tan_fig11", 3),
        ("tan_fig13", "tan_fig11", 3),
    ],
)
def test_figures_share_their_runs_and_probes(first, second, shared, scale):
    assert sum(config in configs(second, scale) for config in configs(first, scale)) == shared


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("dong_fig1", "dong_fig3", 2),
        ("dong_fig7", "dong_fig4", 1),
        ("tan_fig6", "tan_fig7", 3),
        ("tan_fig8", "tan_fig7", 2),
        ("tan_fig12", "tan_fig13", 3),
    ],
)
def test_medium_figures_share_their_runs_and_probes(first, second, shared):
    others = configs(second, "medium")
    assert sum(config in others for config in configs(first, "medium")) == shared


@pytest.mark.parametrize("name", ["tan_fig12", "tan_fig13"])
def test_medium_vgg_figures_take_a_longer_series_from_the_runs_of_figure_11(name):
    longer = configs("tan_fig11", "medium", "probes.frozen_series.steps=1000")
    assert sum(config in longer for config in configs(name, "medium")) == 3


@pytest.mark.parametrize("name", [name for name in FIGURES if name != "tan_fig1"])
def test_medium_keeps_the_papers_stopping_loss_and_takes_fewer_examples_or_seeds(name):
    def examples(scale):
        return sum(c.seeds * c.data.n_train for c in configs(name, scale))

    losses = {c.train.stop_loss for scale in ("medium", "paper") for c in configs(name, scale)}
    assert losses == {0.01 if name.startswith("tan") else None}
    assert examples("quick") < examples("medium") <= examples("paper")


@pytest.mark.parametrize("scale", SCALES)
def test_the_hurst_figure_needs_no_run_of_its_own(scale):
    others = configs("tan_fig3", scale) + configs("tan_fig11", scale)
    assert all(config in others for config in configs("tan_fig4", scale))


@pytest.mark.parametrize("optimizer", ["sgld", "sgd"])
def test_the_papers_mnist_runs_are_those_of_the_plain_command(optimizer):
    command = (
        "data=mnist data.n_train=5000 data.resize=14 model=mlp model.width=128 model.depth=1 "
        f"optimizer={optimizer} optimizer.lr=0.01 optimizer.noise_var=1e-5 train.batch_size=50 "
        "train.epochs=100 seeds=100 measures=[information,kernel] analysis.published_widths=mnist"
    )
    assert compose_sweep(command.split()).configs[0] in configs("dong_fig3", "paper")


def test_sizes_are_ten_equal_steps_up_to_each_data_sets_own_size():
    for name, step in (("cifar10", 5000), ("svhn", 7000)):
        sizes = [c.data.n_train for c in configs("tan_fig3", "paper") if c.data.name == name]
        assert sizes == list(range(step, 10 * step + 1, step))


def test_typed_data_replaces_an_experiments_data_and_nothing_else():
    typed = configs("dong_fig6", "paper", "data=folder", "data.path=pictures")
    assert typed == [
        replace(config, data=replace(config.data, name="folder", path="pictures"))
        for config in configs("dong_fig6", "paper")
    ]


def test_a_typed_optimizer_keeps_the_experiments_rate():
    found = configs("dong_fig4", "paper", "optimizer=adam")
    assert {(c.optimizer.name, c.optimizer.lr) for c in found} == {("adam", 0.02)}


def test_a_stand_in_replaces_only_the_data_that_it_names():
    found = configs("dong_fig1", "paper", "stand_in.cifar10=pictures")
    assert [(c.data.name, c.data.path, c.data.resize, c.model["name"]) for c in found] == [
        ("mnist", None, 14, "mlp"),
        ("folder", "pictures", 16, "cnn"),
    ]


def test_one_stand_in_for_three_data_sets_is_run_once():
    overrides = [f"stand_in.{name}=own.npz" for name in ("cifar10", "cifar100", "svhn")]
    found = configs("tan_fig3", "paper", *overrides)
    assert [(c.data.name, c.data.n_train) for c in found] == [
        ("npz", 5000 * k) for k in range(1, 11)
    ]


@pytest.mark.parametrize(
    ("override", "message"), [("stand_in.cifar=x", "cifar10"), ("stand_in.svhn=''", "is empty")]
)
def test_a_mistyped_stand_in_is_an_error(override, message):
    with pytest.raises(UserError, match=message):
        compose_sweep([override])


def test_an_experiment_that_is_not_yaml_is_an_error_that_names_its_file(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("seeds: 3\n  train: 4\n")
    with pytest.raises(UserError, match=r"mine\.yaml"):
        compose_sweep(["experiment=mine"], config_dir=str(tmp_path))


def test_only_a_chosen_experiment_sets_a_runs_origins():
    assert compose_sweep(["origins=[mine]"]).configs[0].origins == []
    both = compose_sweep(["experiment=dong_fig2,demo", "scale=paper"]).configs
    assert list(scales_of(both).items()) == [("dong_fig2", "paper"), ("demo", "paper")]


@pytest.mark.parametrize("task", config_groups()["task"])
def test_every_task_shrinks_without_an_experiment(task):
    quick, paper = (
        compose_sweep([f"task={task}", f"scale={scale}"]).configs[0] for scale in ("quick", "paper")
    )
    assert quick.seeds * quick.train.epochs < paper.seeds * paper.train.epochs
    if task.startswith("tan"):
        assert (quick.data.n_train, quick.data.resize, paper.data.resize) == (256, 8, None)


def test_a_scales_block_outranks_the_task_and_yields_to_the_command_line(tmp_path):
    (tmp_path / "experiment").mkdir()
    file = tmp_path / "experiment/mine.yaml"
    file.write_text(MINE)

    def runs(*overrides):
        found = compose_sweep(["experiment=mine", *overrides], config_dir=str(tmp_path)).configs
        return [(c.seeds, c.data.n_train, c.model["width"]) for c in found]

    assert runs("scale=paper") == [(50, 5000, 64), (50, 5000, 128), (50, 5000, 256)]
    assert runs() == [(2, 500, 4), (2, 500, 8)]
    assert runs("scale=medium") == [(10, 5000, 16), (10, 5000, 32)]
    assert runs("seeds=7", "model.width=5") == [(7, 500, 5)]
    file.write_text(MINE.replace("seeds: 2", "sedes: 2"))
    with pytest.raises(UserError, match="sedes"):
        runs()


def test_the_regularizers_differ_from_plain_sgd_in_one_key_each():
    plain, *others = (flatten(asdict(config)) for config in configs("regularizers"))
    changed = [differing([plain, other]) for other in others]
    keys = ["optimizer.name", "train.label_smoothing", "train.mixup", "train.augment"]
    assert changed == [[key] for key in keys]


def test_grokking_is_valid_and_follows_its_measures_along_training():
    for config in configs("grokking"):
        check_config(config)
        assert config.probes.along_training
    assert [config.optimizer.weight_decay for config in configs("grokking")] == [0, 2]
