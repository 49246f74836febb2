import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from gapscope.analysis.families import NAMES
from gapscope.pipeline import cli


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["optimizer.lrr=0.1"], "Did you mean 'optimizer.lr'?"),
        (["batch_size=3"], "Did you mean 'train.batch_size'?"),
        (["sedes=3"], "Did you mean 'seeds'?"),
        (["model.widht=3"], "Did you mean 'model.width'?"),
        (["model=mpl"], "Did you mean 'mlp'?"),
        (["measures=[kernal]"], "Did you mean 'kernel'?"),
        (["optimizer.schedule=cosin"], "Did you mean 'cosine'?"),
        (["seeds=many"], "seeds cannot be 'many'"),
        (["model.width=1.5"], "Set model.width to a whole number"),
        (["optimizer.lr=-1"], "Set optimizer.lr to a number above 0"),
        (["optimizer.lr=nan"], "Set optimizer.lr to a number above 0"),
        (["data.n_train=40"], "Set train.batch_size to at most 40"),
        (["-m", "data.n_train=100,5000"], "Set data.n_train to at most 1297"),
        (["-m", "analysis.tau=0.1,0.2"], "gapscope report OUT"),
        (["-m", "seeds=range(1,200)", "train.epochs=range(1,200)"], "fewer values"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_paragraph_with_the_remedy_before_any_training(words, remedy, capsys):
    assert cli.main(["run", *words]) == 2
    message = capsys.readouterr().err
    assert remedy in message
    assert message.count("\n") == 1
    assert not Path("outputs").exists()


@pytest.mark.parametrize("flags", [[], ["--resolve"]])
def test_cfg_prints_the_composed_config_and_runs_nothing(flags, capsys):
    assert cli.main(["run", "optimizer=adam", "train.epochs=7", "--cfg", "job", *flags]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["optimizer"]["lr"], config["train"]["epochs"]) == (0.001, 7)
    assert not Path("outputs").exists()


def test_help_lists_groups_and_keys_without_importing_torch():
    code = (
        "import sys; from gapscope.pipeline import cli; cli.main(['--help']); "
        "cli.main(['run', '--help']); assert not {'torch', 'pandas'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "optimizer: adam, adamw, custom, sam, sgd, sgld" in done.stdout
    assert "batch_size: 50" in done.stdout


def test_symbols_print_in_a_locale_that_lacks_them(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "gapscope.pipeline", "measures"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "½ log det(Id + c·V)" in done.stdout


def test_measures_lists_every_family_with_formulas_and_probes(capsys):
    assert cli.main(["measures"]) == 0
    printed = capsys.readouterr().out
    assert all(f"Family {name}." in printed for name in NAMES)
    assert "½ log det(Id + c·V)" in printed
    assert "seed_distances" in printed


def test_fetch_has_nothing_to_do_for_embedded_data(capsys):
    assert cli.main(["fetch", "data=digits"]) == 0
    assert "nothing to download" in capsys.readouterr().out
