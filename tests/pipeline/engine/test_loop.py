from dataclasses import replace

import numpy as np
import pytest
import torch
from gapscope.pipeline import load, run
from gapscope.pipeline.builders.loss import build_loss
from gapscope.pipeline.config.compose import compose_sweep
from gapscope.pipeline.config.schema import OptimizerConfig
from gapscope.pipeline.engine import hardware, threads
from gapscope.pipeline.engine.optimizers import learning_rate
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.engine.step import RecordedPass
from gapscope.pipeline.jobs.execute import Unattended, complete
from gapscope.pipeline.jobs.plan import plan_sweep
from gapscope.pipeline.reference.training import train
from gapscope.pipeline.store.arrays import read_arrays
from tiny_runs import TINY, PauseAfter, finished, stored_arrays


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["optimizer.weight_decay=0.1", "train.sampling=iid"],
        ["optimizer.momentum=0.9", "optimizer.weight_decay=0.01"],
        ["optimizer=adam", "optimizer.weight_decay=0.01"],
        ["optimizer=adamw", "optimizer.weight_decay=0.1"],
        ["model=cnn", "optimizer.lr=0.1"],
        ["model=nin", "optimizer.momentum=0.5"],
    ],
    ids=" ".join,
)
def test_stacked_training_equals_a_plain_pytorch_loop(overrides):
    run([*TINY, "train.epochs=2", "seeds=3", "measures=[]", "out=study", *overrides])
    study = load("study")
    name, config = study.runs[0], study.index.jobs[0].config
    data = study.data(name, 2)
    orders = [epoch_order("training", config.train.sampling, [2], e, 100) for e in range(2)]
    expected, _ = train(
        study.model(name, 2, initial=True).train(),
        build_loss(config),
        data.x_train,
        data.y_train,
        config.optimizer,
        torch.cat(orders).view(-1, 20),
    )
    torch.testing.assert_close(
        study.model(name, 2).state_dict(), expected.state_dict(), rtol=1e-3, atol=2e-5
    )


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=sgld model.width=120 model.depth=2",
        "optimizer=sgld optimizer.schedule=step",
        "optimizer.momentum=0.9 optimizer.weight_decay=0.01",
        "optimizer.momentum=0.9 optimizer.nesterov=true optimizer.clip=0.5",
        "optimizer=adam",
        "optimizer=sam",
        "optimizer=sgld model=cnn model.width=20",
        "optimizer=sgld model=cnn model.width=3 data.resize=7",
        "optimizer.momentum=0.9 optimizer.clip=0.5 model=cnn model.width=8",
        "optimizer=sam model=cnn model.width=8",
    ],
)
def test_repeating_a_recorded_step_changes_no_number(monkeypatch, overrides):
    words = [*overrides.split(), "train.epochs=2", "seeds=2", "probes.covariance.points=2"]
    words += ["measures=[information]" if "sgld" in overrides else "measures=[]"]
    words += ["probes.gap.points=2", "probes.batch_gradients.bins=3"]
    suited = []
    suits = RecordedPass.suits
    monkeypatch.setattr(RecordedPass, "suits", lambda s: suited.append(suits(s)) or suited[-1])
    recorded = stored_arrays(finished(*words, "store=recorded"))
    assert suited and all(suited)
    monkeypatch.setattr(RecordedPass, "suits", lambda stack: False)
    np.testing.assert_equal(recorded, stored_arrays(finished(*words, "store=anew")))


def test_sgld_adds_noise_of_the_stated_variance():
    job = finished(
        *("optimizer=sgld", "optimizer.lr=1e-12", "optimizer.noise_var=1e-2", "model.width=200"),
        *("train.epochs=4", "seeds=2", "measures=[]"),
    )
    first, last = (read_arrays(f, "weights.") for f in (job.folder.initial, job.folder.final))
    moves = np.concatenate([(last[name] - first[name]).reshape(2, -1) for name in last], 1)
    assert moves.var(1) == pytest.approx([20 * 1e-2] * 2, rel=0.04)
    assert abs(np.corrcoef(moves)[0, 1]) < 0.03


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_a_seed_gives_the_same_result_alone_as_among_others(model):
    common = [*TINY, f"model={model}", "optimizer=sgld", "data.label_noise=0.2", "train.epochs=3"]
    common += ["measures=[information]", "probes.covariance.exact_up_to=0"]
    common += ["probes.covariance.points=3"]
    run([*common, "seeds=4", "out=among"])
    run([*common, "seeds=1", "first_seed=2", "out=alone", "store=alone-runs"])
    among, alone = (load(out).seeds.query("seed == 2") for out in ("among", "alone"))
    assert len(alone) > 40
    np.testing.assert_allclose(among.value, alone.value, rtol=2e-4, atol=1e-6)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_probes_leave_the_final_weights_identical(model):
    common = [f"model={model}", "optimizer=sgld", "train.epochs=2", "seeds=10"]
    bare = finished(*common, "measures=[]", "store=bare")
    probed = finished(*common, "measures=[information,kernel]", "store=probed")
    np.testing.assert_equal(read_arrays(bare.folder.final), read_arrays(probed.folder.final))


def test_a_run_paused_again_and_again_equals_an_undisturbed_one():
    common = ["optimizer=sgld", "train.epochs=5", "seeds=10", "train.stop_loss=2.2"]
    common += ["optimizer.lr=0.05", "measures=[information,kernel]", "probes.covariance.points=3"]
    common += ["probes.seed_distances.points=5"]
    whole = finished(*common, "store=whole")
    assert len(set(read_arrays(whole.folder.final)["progress.step"])) > 1
    pauses = 0
    while True:
        try:
            pieced = finished(*common, "store=pieced", control=PauseAfter(2 + pauses % 4))
            break
        except InterruptedError:
            pauses += 1
    assert pauses > 8
    np.testing.assert_equal(stored_arrays(pieced), stored_arrays(whole))
    assert not pieced.folder.leftovers()


def test_a_pause_between_two_stacks_in_the_first_step_changes_nothing(monkeypatch):
    monkeypatch.setattr(threads, "stack_size", lambda *_: 1)
    common = ["train.epochs=1", "seeds=10", "measures=[kernel]"]
    with pytest.raises(InterruptedError):
        finished(*common, "store=pieced", control=PauseAfter(6))
    pieced, whole = finished(*common, "store=pieced"), finished(*common, "store=whole")
    np.testing.assert_equal(stored_arrays(pieced), stored_arrays(whole))


def test_seeds_too_large_to_stack_or_to_hold_give_the_same_numbers(monkeypatch):
    common = ["optimizer=sgld", "train.epochs=2", "seeds=10", "measures=[information,kernel]"]
    common += ["probes.covariance.points=2", "probes.covariance.exact_up_to=0"]
    roomy = stored_arrays(finished(*common, "store=roomy"))
    job = plan_sweep(compose_sweep([*TINY, *common, "store=tight"])).jobs[0]
    job.folder.path.mkdir(parents=True)
    monkeypatch.setattr(threads, "stack_size", lambda *_: 1)
    monkeypatch.setattr(hardware, "memory_limit", lambda: 1000)
    complete(job, Unattended())
    for name, values in stored_arrays(job).items():
        np.testing.assert_allclose(values, roomy[name], rtol=2e-3, atol=1e-4, err_msg=name)


def test_each_seed_stops_at_its_first_epoch_below_the_loss():
    common = [*TINY, "optimizer.lr=0.1", "seeds=6", "train.epochs=12", "measures=[]"]
    free = finished(*common, "probes.gap.points=1000")
    losses = read_arrays(free.folder.probe(free.probes["gap"]))["train_loss"][:, 5::5]
    target = float(np.median(losses[:, -1]))
    run([*common, f"train.stop_loss={target}", "out=stopped"])
    seeds = load("stopped").seeds.set_index("measure")
    reached = (losses <= target).any(1)
    epochs = np.where(reached, (losses <= target).argmax(1) + 1, 12)
    assert seeds.loc["epochs_trained", "value"].tolist() == epochs.tolist()
    assert seeds.loc["loss_gap", "reached_stop"].tolist() == reached.tolist()
    np.testing.assert_allclose(seeds.loc["train_loss", "value"], losses[range(6), epochs - 1], 1e-4)
    assert "3 of 6 seeds never reached" in load("stopped").summary.note[0]


def test_a_diverged_seed_is_counted_and_spoils_no_other():
    common = ["data=synthetic", "model.width=10", "optimizer=sgld", "optimizer.lr=0.004"]
    common += ["train.batch_size=10", "train.epochs=3", "probes.covariance.points=3"]
    summary = run([*common, "seeds=30", "measures=[information,kernel]", "out=all"])
    seeds = load("all").seeds
    gaps = seeds[seeds.measure == "loss_gap"]
    diverged = int((gaps.status == "diverged").sum())
    assert 0 < diverged <= 20
    numbered = summary[summary.status.isin(["ok", "at_null"])]
    assert {"info_logdet", "info_kernel_steps"} <= set(numbered.measure)
    assert np.isfinite(numbered["mean"]).all()
    assert (numbered.seeds == 30 - diverged).all()
    assert numbered.note.str.contains(f"{diverged} of 30 seeds diverged").all()
    survivor = int(gaps.sort_values("value").seed.iloc[0])
    run(
        [
            *common,
            "seeds=1",
            f"first_seed={survivor}",
            "measures=[information]",
            "out=one",
            "store=one-runs",
        ]
    )
    alone = load("one").seeds.set_index(["measure", "variant"]).value
    among = seeds[seeds.seed == survivor].set_index(["measure", "variant"]).value
    np.testing.assert_allclose(among[alone.index], alone, rtol=2e-2)


def test_a_run_whose_seeds_all_diverge_has_a_status_and_no_numbers():
    summary = run(["data=synthetic", "optimizer.lr=10", "seeds=2", "train.epochs=5"])
    assert set(summary.status) <= {"diverged", "not_applicable"}
    assert summary["mean"].isna().all()
    assert summary.note.str.len().min() > 0


def test_a_seed_that_blows_up_on_its_last_step_is_marked():
    summary = run([*TINY, "data.n_train=20", "train.epochs=1", "optimizer.lr=1e6", "measures=[]"])
    assert set(summary.status) == {"diverged"}


def test_a_finished_job_leaves_the_checkpoint_of_another_job_in_its_folder():
    common = ["train.epochs=2", "seeds=2"]
    finished(*common, "measures=[]")
    with pytest.raises(InterruptedError):
        finished(*common, "measures=[information]", control=PauseAfter(6))
    assert finished(*common, "measures=[]").folder.leftovers()
    assert not finished(*common, "measures=[information]").folder.leftovers()


def test_schedules_follow_their_closed_forms():
    config = OptimizerConfig(lr=1.0, warmup=2.0)

    def rates(schedule):
        return [learning_rate(replace(config, schedule=schedule), t, 24, 2) for t in range(24)]

    assert rates("constant")[:6] == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates("cosine")[4:] == pytest.approx(np.cos(np.arange(20) * np.pi / 40) ** 2)
    assert rates("step")[4:] == pytest.approx([1] * 8 + [0.1] * 6 + [0.01] * 6)
