import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from gapscope.pipeline import cli, load, run
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.jobs import execute
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.store.study import add_to_study

TINY = ["data.n_train=60", "data.n_test=50", "model.width=4", "train.batch_size=20"]
TINY += ["train.epochs=2", "seeds=2"]
FORMAT_1 = Path(__file__).parent / "format-1"
# Standard variants that have changed since that record was made, and that its probes cannot give.
NEED_NEW_PROBES = ["subgaussian_r", "flatness_term", "hurst", "rademacher_fbm", "bound_trace"]
NEED_NEW_PROBES += ["bound_logdet", "bound_logdet_layers", "bound_logdet_diagonal"]
NEED_NEW_PROBES += ["bound_variance", "bound_lipschitz", "bound_dispersion"]
# Those that no probe brings back, with what their notes point to.
WITHDRAWN = {
    "bound_fbm": "analysis.beta",
    "bound_kernel_weights": "published",
    "bound_kernel_steps": "published",
}


def job(*overrides):
    return plan_sweep(compose_sweep([*TINY, *overrides])).jobs[0]


def stamps():
    files = [
        *Path("outputs/runs").rglob("*.safetensors"),
        *Path("outputs/runs").rglob("record.json"),
    ]
    return {path: path.stat().st_mtime_ns for path in files}


@pytest.mark.parametrize(
    "override",
    [
        *("measures=[]", "out=x", "store=y", "device=cpu", "analysis.tau=0.3", "data.root=z"),
        *("probes.gap.points=3", "optimizer.lr=1e-2", "optimizer.noise_var=1"),
    ],
)
def test_the_id_ignores_what_does_not_change_training(override):
    assert job(override).id == job().id


def test_the_id_changes_with_everything_that_does():
    overrides = ["seeds=3", "first_seed=1", "data.label_noise=0.1", "data.n_train=61"]
    overrides += ["model.depth=2", "optimizer=sgld", "optimizer=sgld optimizer.noise_var=1"]
    overrides += ["train.shared_init=true", "train.sampling=iid", "optimizer.weight_decay=0.1", ""]
    assert len({job(*each.split()).id for each in overrides}) == len(overrides)


def test_another_measure_runs_only_the_missing_probes(monkeypatch, capsys):
    run([*TINY, "measures=[]"])
    before = stamps()
    with monkeypatch.context() as patch:
        patch.setattr(execute, "_train", None)
        assert "hessian_trace" in set(run([*TINY, "measures=[flatness]"]).measure)
    assert "replayed" not in capsys.readouterr().out
    assert before.items() < stamps().items()

    before = stamps()
    summary = run([*TINY, "measures=[information]"])
    assert "Training will be replayed" in capsys.readouterr().out
    assert before.items() < stamps().items()
    assert {"pacbayes_flatness", "info_logdet"} <= set(summary.measure)
    assert not summary.duplicated(["run", "measure", "variant"]).any()
    assert not summary.note.str.contains("replay").any()

    before = stamps()
    pd.testing.assert_frame_equal(run([*TINY, "measures=[information]"]), summary)
    assert before == stamps()


def test_report_takes_analysis_settings_and_touches_no_record():
    summary = run([*TINY, "seeds=10", "measures=[kernel]", "out=o"])
    before = stamps()
    assert cli.main(["report", "analysis.kernel_percentile=50"]) == 0
    row = "measure == 'info_kernel_weights' and variant == 'standard'"
    wider = pd.read_csv("o/tables/summary.csv")
    assert wider.query(row)["mean"].item() < summary.query(row)["mean"].item()
    assert stamps() == before
    assert cli.main(["report", "o", "train.epochs=3"]) == 2


def test_commands_add_to_a_named_study_and_unnamed_ones_never_mix():
    run([*TINY, "measures=[]", "optimizer.lr=0.1", "out=o"])
    summary = run([*TINY, "measures=[]", "optimizer.lr=0.2", "out=o"])
    leading = ["run", "data", "model", "optimizer", "optimizer.lr", "measure"]
    assert list(summary.columns[:6]) == leading
    assert set(summary["optimizer.lr"]) == {0.1, 0.2}
    for lr in (0.1, 0.2):
        assert run([*TINY, "measures=[]", f"optimizer.lr={lr}"]).run.nunique() == 1
    assert len(list(Path("outputs/runs").glob("r*"))) == 2


def test_a_later_command_keeps_what_an_unfinished_one_asked_for():
    queued = job("measures=[information]")
    add_to_study(Path("o"), [queued], "first")
    run([*TINY, "measures=[norms]", "out=o"])
    execute.complete(queued, execute.Unattended())
    status = load("o").summary.set_index(["measure", "variant"]).status
    assert status["info_logdet", "standard"] == status["param_norm", "standard"] == "ok"


def test_an_edited_experiment_replaces_its_own_runs_and_no_others():
    file = Path("conf/experiment/mine.yaml")
    file.parent.mkdir(parents=True)
    run([*TINY, "measures=[]", "optimizer.lr=0.3", "out=o"])
    for lr in (0.1, 0.2):
        file.write_text(f"# @package _global_\noptimizer: {{lr: {lr}}}\n")
        summary = run([*TINY, "measures=[]", "experiment=mine", "out=o"], config_dir="conf")
    assert set(summary["optimizer.lr"]) == {0.2, 0.3}


def test_the_last_analysis_setting_given_holds_for_the_whole_study():
    common = [*TINY, "measures=[]", "out=o"]
    for words, expected in ((["analysis.tau=0.2"], 0.2), ([], 0.2), (["analysis.tau=0.05"], 0.05)):
        run([*common, *words])
        assert json.loads(Path("o/tables/analysis.json").read_text())["tau"] == expected


def test_sgds_virtual_noise_is_swept_over_one_training():
    summary = run([*TINY, "measures=[information]", "optimizer.noise_var=1e-5,1e-4"])
    traces = summary.query("measure == 'info_trace' and variant == 'standard'")
    assert traces["mean"].iloc[0] == pytest.approx(10 * traces["mean"].iloc[1])
    assert traces.run.nunique() == 2
    assert len(list(Path("outputs/runs").glob("r*"))) == 1


def _by_measure(summary):
    return summary.set_index(["measure", "variant"]).sort_index()


def test_a_record_of_format_1_opens_whole():
    """The folder was written by the first release. It is never regenerated."""
    shutil.copytree(FORMAT_1, "old")
    study = load("old/study")
    stored, now = _by_measure(pd.read_csv("old/summary.csv")), _by_measure(study.summary)
    stored = stored.drop("bound_fbm_full", level="measure")  # `bound_fbm` has absorbed it
    changed = [(name, "standard") for name in (*NEED_NEW_PROBES, *WITHDRAWN)]
    same = stored.drop(changed)
    assert now.status[same.index].tolist() == same.status.tolist()
    pinned = pytest.approx(same["mean"].tolist(), rel=1e-4, nan_ok=True)
    assert now["mean"][same.index].tolist() == pinned

    assert set(now.status[changed]) == {"not_applicable"}
    for name, remedy in (dict.fromkeys(NEED_NEW_PROBES, "Repeat") | WITHDRAWN).items():
        assert remedy in now.note[name, "standard"]
    renamed = stored["mean"]["hurst", "standard"]
    assert now["mean"]["hurst_gradient", "standard"] == pytest.approx(renamed, rel=1e-4)
    assert "failed" not in set(now.status)

    name = study.runs[0]
    data = study.data(name, 1)
    errors = study.model(name, 1)(data.x_train).argmax(1) != data.y_train
    recorded = study.seeds.query("seed == 1 and measure == 'train_error'").value.item()
    assert errors.double().mean().item() == pytest.approx(recorded)
    assert cli.main(["report", "old/study"]) == cli.main(["status", "old/study"]) == 0


def test_repeating_its_command_completes_a_record_of_format_1(undrawn, contents):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    before, (command,) = contents("runs"), load("study").index.commands
    now = _by_measure(run(shlex.split(command)[2:]))
    assert set(now.run) == {"r1ce1ee042127"}
    assert before.items() < contents("runs").items()
    assert now["mean"][[(name, "standard") for name in NEED_NEW_PROBES]].notna().all()


def test_a_command_of_release_0_2_0_finds_its_study_and_its_runs():
    words = ["data.n_train=40", "train.batch_size=20", "train.epochs=2", "seeds=2", "measures=[]"]
    plan = plan_sweep(compose_sweep([*words, "optimizer=sgd,sgld"], True))
    assert plan.out == Path("outputs/digits-mlp-c6f3c0")
    assert [job.id for job in plan.jobs] == ["r28211573f817", "rd266258fb3a3"]


def test_a_newer_format_asks_for_an_upgrade(capsys):
    run([*TINY, "measures=[]", "out=o"])
    index = Path("o/study.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    assert cli.main(["report", "o"]) == 2
    assert "Upgrade gapscope" in capsys.readouterr().err
