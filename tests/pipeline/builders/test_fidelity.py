"""Whatever a user's module does, a run ends where a plain PyTorch loop over it ends."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline.builders.copies import for_trials
from gapscope.pipeline.builders.model import builder
from gapscope.pipeline.data.loading import load_dataset
from gapscope.pipeline.engine.rng import fixed_seed, torch_seed
from gapscope.pipeline.engine.sampling import epoch_order
from gapscope.pipeline.support.errors import UserError
from torch.nn import functional

CUSTOM = ("model=custom", "model._target_=my_nets.build", "data.n_train=60", "optimizer.lr=0.1")
NET = """
import random
import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(64, 6), nn.Linear(6, 6), nn.Linear(6, 10)
        {init}

    def forward(self, x):
        h = self.first(x.flatten(1)).tanh()
        {step}
        return self.last(self.inner(h).tanh())

def build():
    return {built}
"""
CLIP = """
class Clip(torch.autograd.Function):
    forward = staticmethod(lambda context, h: h.clone())
    backward = staticmethod(lambda context, gradient: gradient.clamp(-0.01, 0.01))
"""
# Each kind's code, and words from the reason that it takes the plain path, if it does.
KINDS = {
    "ordinary": ({}, ""),
    "dropout": ({"step": "h = nn.functional.dropout(h, 0.3, self.training)"}, ""),
    "batch norm": ({"init": "self.n = nn.BatchNorm1d(6)", "step": "h = self.n(h)"}, ""),
    "unused layer": ({"init": "self.spare = nn.Linear(2, 2)"}, ""),
    "squeeze": ({"step": "h = h[:, :, None].squeeze()"}, ""),
    "one instance": ({"top": "KEPT = {}", "built": "KEPT.setdefault(0, Net())"}, ""),
    "compiled": ({"built": "torch.compile(Net())"}, ""),
    "checkpoint": ({"step": "h = checkpoint(self.inner, h, use_reentrant=False)"}, "since"),
    "reentrant": ({"step": "h = checkpoint(self.inner, h, use_reentrant=True)"}, "since"),
    "script": ({"built": "torch.jit.script(Net())"}, "TorchScript"),
    "weight norm": ({"init": "nn.utils.weight_norm(self.inner)"}, "since"),
    "squeeze, softmax": ({"step": "h = h.squeeze().softmax(1)"}, "since"),
    "masking hook": (
        {"init": "m = torch.rand(6, 64) > 0.5; self.first.weight.register_hook(lambda g: g * m)"},
        "gradient hooks",
    ),
    "module hook": (
        {"init": "self.inner.register_full_backward_hook(lambda m, i, o: (2 * i[0],))"},
        "gradient hooks",
    ),
    "clipping": ({"top": CLIP, "step": "h = Clip.apply(h)"}, "not linear"),
    "max norm": (
        {"step": "self.last.weight.data.renorm_(2, 0, 0.8) if self.training else None"},
        "changes its own weights",
    ),
    "late warm-up": (
        {"init": "self.t = 0", "step": "self.t += self.training; h = h * (1 + (self.t > 4))"},
        "attribute t as it trains",
    ),
    "reassigned buffer": (
        {
            "init": "self.register_buffer('mean', torch.zeros(6))",
            "step": "h = h - self.mean; self.mean = self.mean + self.training * h.detach().mean(0)",
        },
        "since",
    ),
    "drawn rate": ({"init": "self.k = random.random()", "step": "h = h * self.k"}, "k differs"),
    "layer in a list": (
        {"init": "self.fixed = [nn.Linear(6, 6)]", "step": "h = self.fixed[0](h)"},
        "since",
    ),
    "layer drop": (
        {"step": "h = self.inner(h) if self.training and random.random() < 0.5 else h"},
        "from Python",
    ),
    "rare branch": (
        {
            "init": "self.rare = nn.Linear(6, 6)",
            "step": "h = self.rare(h) if self.training and x[0].mean() > 0 else h",
        },
        "vmap cannot",
    ),
    "open file": ({"init": "self.log = open('log.txt', 'a')"}, "since"),
}


@pytest.fixture
def net(write):
    def net(top="", init="", step="", built="Net()"):
        write("my_nets.py", NET.format(top=top, init=init, step=step, built=built))

    return net


def plainly_trained(study, seed, optimizer):
    """The user's own loop, with the run's batches and random draws."""
    config = study.index.jobs[0].config
    module = builder(config, load_dataset(config.data))(seed)
    data, optimizer = study.data(study.runs[0], seed), optimizer(module.parameters())
    batches = [
        rows
        for epoch in range(config.train.epochs)
        for rows in epoch_order("training", config.train.sampling, [seed], epoch, 60)[0].split(20)
    ]
    for step, rows in enumerate(batches):
        with fixed_seed(torch_seed("training dropout", seed, step)):
            optimizer.zero_grad()
            functional.cross_entropy(module(data.x_train[rows]), data.y_train[rows]).backward()
            optimizer.step()
    return module.eval()


def assert_same(study, optimizer):
    for seed in (0, 1):
        expected, found = plainly_trained(study, seed, optimizer), study.model(study.runs[0], seed)
        for name, value in expected.state_dict().items():
            assert torch.allclose(found.state_dict()[name], value, 1e-3, 1e-4), name
        data, rows = study.data(study.runs[0], seed), study.seeds
        loss = functional.cross_entropy(expected(data.x_test), data.y_test).item()
        recorded = rows[(rows.measure == "test_loss") & (rows.seed == seed)].value.item()
        assert recorded == pytest.approx(loss, 1e-4)
        assert torch.allclose(found(data.x_test), expected(data.x_test), atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_ends_where_a_plain_loop_does(net, plan, train, kind):
    parts, reason = KINDS[kind]
    net(**parts)
    keys = (*CUSTOM, "train.epochs=3", "optimizer.momentum=0.9", "optimizer.weight_decay=0.05")
    said = next(notice for notice in plan(*keys).notices if notice.startswith("Model"))
    assert ("plain PyTorch" in said) == bool(reason) and reason in said, said
    with torch.compiler.set_stance("force_eager"):
        assert_same(train(*keys), lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0, 0.05))


@pytest.mark.parametrize(
    ("parts", "copied"),
    [
        ({}, True),
        ({"init": "self.f = lambda h: self.inner(h)", "step": "h = self.f(h)"}, True),
        ({"init": "self.first.weight.gain = 2", "step": "h = h * self.first.weight.gain"}, True),
        ({"init": "self.f = lambda h, layer=self.inner: layer(h)"}, False),
        ({"init": "self.times = self.inner.bias.mul"}, False),
        ({"init": "global LAST; LAST = self.inner", "step": "h = LAST(h)"}, False),
        ({"top": "K = {}", "init": "K[id(self)] = 2", "step": "h = h * K[id(self)]"}, False),
        ({"top": "SEEN = []", "init": "self.seen = SEEN"}, False),
        ({"init": "self.view = nn.Parameter(self.first.weight.data[2:])"}, False),
        ({"init": "self.k = np.random.default_rng().random()"}, False),
        ({"init": "self.inner.bias.data += np.random.default_rng().random()"}, False),
        (KINDS["open file"][0], False),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_trials_take_copies_only_if_they_equal_what_the_constructor_gives(parts, copied):
    code = {"__name__": "my_nets"}
    exec(NET.format(**{"top": "", "init": "", "step": "", "built": "Net()"} | parts), code)

    def build(seed):
        with fixed_seed(seed):
            return code["build"]()

    x = torch.randn(5, 64)
    trials = for_trials(build, x)
    assert (trials is not build) == copied
    for seed in (0, 1, 1, 5) if copied else ():
        module = trials(seed)
        assert torch.equal(module(x), build(seed)(x))
        module.inner.bias.data += 1


def test_the_trials_seldom_call_the_constructor(net, plan):
    net(
        init="Path('calls').write_text(Path('calls').read_text() + '.')",
        top="from pathlib import Path",
    )
    Path("calls").write_text("")
    plan(*CUSTOM)
    assert 0 < len(Path("calls").read_text()) <= 11


def test_a_sweep_over_sizes_describes_its_model_once(write, plan):
    net = "nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.Linear(width, 10))"
    write("my_nets.py", f"from torch import nn\ndef build(width): return {net}")
    notices = plan(*CUSTOM, "model.width=20,2,3").notices
    ((said, runs),) = [each for each in notices.items() if each[0].startswith("Model")]
    assert "has 160 to 1,510 trainable parameters" in said and runs == 3


def test_adam_counts_only_the_steps_that_use_a_layer(net, train):
    net(**KINDS["rare branch"][0])
    study = train(*CUSTOM, "train.epochs=3", "optimizer=adamw", "optimizer.lr=0.01")
    decay = study.index.jobs[0].config.optimizer.weight_decay
    assert_same(study, lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=decay))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            {"init": "self.rng = np.random.default_rng(0)", "step": "h = h * self.rng.random()"},
            "in its attribute rng",
        ),
        ({"init": "Net.t = 0", "step": "Net.t += 1; h = h * (1 + (Net.t > 500))"}, "changes Net.t"),
        ({"top": "T = [0]", "step": "T[0] += 1; h = h * min(1, T[0] / 9)"}, r"changes T\[0\]"),
        ({"init": "self.z = nn.Parameter(torch.ones(2) * 1j)"}, "complex parameter z"),
    ],
)
def test_what_cannot_be_kept_for_each_seed_is_refused_by_name(net, plan, parts, message):
    net(**parts)
    with pytest.raises(UserError, match=message):
        plan(*CUSTOM)


def test_a_global_table_is_searched_without_building_its_entries(net, plan):
    table = "class Lazy(dict):\n    __getitem__ = None\nLAYERS = Lazy(relu=nn.ReLU)"
    net(top=table, init="assert 'relu' in LAYERS")
    assert any("can be stacked" in notice for notice in plan(*CUSTOM).notices)


def test_a_global_that_only_counts_is_no_obstacle(net, plan):
    net(top="CALLS = 0", step="global CALLS; CALLS += 1")
    assert any("can be stacked" in notice for notice in plan(*CUSTOM).notices)


@pytest.mark.parametrize(
    "parts",
    [
        {"init": "self.t = 0", "step": "self.t += self.training; h = h * self.t"},
        {"init": "nn.utils.spectral_norm(self.first)"},
    ],
    ids=["counter", "spectral norm"],
)
def test_the_examples_meet_the_state_that_their_step_meets(net, train, parts):
    net(**parts)
    study = train(*CUSTOM, "measures=[information]", "optimizer=sgld", "train.batch_size=60")
    run, rows = study.runs[0], []
    data = study.data(run, 0)
    for x, y in zip(data.x_train.split(1), data.y_train.split(1), strict=True):
        module = builder(config := study.index.jobs[0].config, load_dataset(config.data))(0)
        functional.cross_entropy(module(x), y).backward()
        rows.append(torch.cat([p.grad.flatten() for p in module.parameters()]))
    probe = study.probe(run, "batch_gradients")
    found = probe["trace"][0, 0] / probe["scale"][0, 0]
    assert found == pytest.approx(torch.stack(rows).var(0).sum().item(), 1e-3)


@pytest.mark.parametrize(
    "parts",
    [
        {"step": "h = h - h.mean(0) if len(h) >= 16 else h"},
        {"init": "self.t = 0", "step": "self.t += self.training; h = h - (self.t > 7) * h.mean(0)"},
    ],
    ids=["in large batches", "after a warm-up"],
)
def test_mixing_that_no_trial_shows_is_found_in_training(net, train, parts):
    net(**parts)
    rows = train(*CUSTOM, "measures=[information]", "optimizer=sgld", "train.epochs=4").summary
    sums = rows[rows.measure.str.startswith(("info_", "bound_"))]
    assert set(sums.status) == {"not_applicable"}
    assert set(rows[rows.measure == "loss_gap"].status) == {"ok"}


def test_per_example_gradients_pass_through_the_hooks(net, train):
    def information(**parts):
        net(**parts)
        rows = train(*CUSTOM, "measures=[information]", "optimizer=sgld").summary
        return rows[rows.variant == "standard"].set_index("measure")["mean"]["info_variance"]

    hooked = information(init="self.inner.register_full_backward_hook(lambda m, i, o: (i[0] * 0,))")
    assert hooked == pytest.approx(information(step="h = h.detach()"), 1e-4)
    assert hooked != pytest.approx(information(), 1e-2)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [KINDS["clipping"], KINDS["max norm"], (KINDS["reassigned buffer"][0], "outside its weights")],
)
def test_no_theorem_is_claimed_for_steps_that_it_does_not_cover(net, train, parts, reason):
    net(**parts)
    rows = train(*CUSTOM, "measures=[information]").summary
    bounds = rows[rows.measure.str.startswith("bound_")]
    assert set(bounds.status) == {"not_applicable"} and bounds.note.str.contains(reason).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["reentrant", "script", "weight norm", "late warm-up"])
def test_the_plain_path_gives_every_measure_of_the_same_function(net, train, kind):
    small = (
        "probes.hessian.vectors=4 probes.perturbation.draws=2 probes.iterates.steps=40 "
        "measures=[information,norms,flatness,kernel,topology] train.batch_size=6"
    )

    def means(parts, out):
        net(**parts)
        rows = train(*CUSTOM, *small.split(), f"out={out}").summary
        assert "failed" not in set(rows.status), rows[rows.status == "failed"].note.iloc[0]
        return rows.set_index(["measure", "variant"])["mean"].dropna()

    found = means(KINDS[kind][0], "plain")
    if kind in ("weight norm", "late warm-up"):  # no fast model has the same parameters and steps
        assert {"bound_logdet", "hessian_top_eigenvalue", "pacbayes_flatness"} <= set(
            found.index.get_level_values(0)
        )
        return
    expected = means({} if kind == "script" else {"step": "h = self.inner(h)"}, "fast")
    assert ("bound_logdet", "standard") in found.index
    assert np.allclose(found, expected[found.index], 2e-2, 1e-6)
