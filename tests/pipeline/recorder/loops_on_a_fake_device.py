"""Records one loop on the CPU and on a fake accelerator. `test_devices.py` runs it as a script.

The device is registered with torch, which cannot be undone. Like Apple's GPU it has no float64,
has a generator of its own, and does not mix its tensors with the CPU's.
"""

from types import SimpleNamespace

import torch
from gapscope.pipeline import Recorder
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.data import DataLoader, TensorDataset

aten, GENERATOR = torch.ops.aten, torch.Generator()
_setup_privateuseone_for_python_backend(
    "fake",
    SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=GENERATOR.manual_seed,
        get_rng_state=lambda device: GENERATOR.get_state(),
        set_rng_state=lambda state, device: GENERATOR.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    ),
)
FAKE = torch.device("fake", 0)


class OnFake(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The fake device has no float64.")
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=FAKE)
        tensor.values_on_cpu = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_cpu = [t for t in tree_leaves([args, kwargs]) if type(t) is Tensor and t.dim()]
        indexes = func is aten.index.Tensor and isinstance(args[0], cls)
        if on_cpu and not indexes and func is not aten.copy_.default:
            raise RuntimeError(f"{func} got tensors on the CPU and on the fake device.")
        target = kwargs.get("device") or FAKE
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if any(each.name == "generator" for each in func._schema.arguments):
            kwargs["generator"] = GENERATOR
        inner = tree_map(lambda each: getattr(each, "values_on_cpu", each), (args, kwargs))
        result = func(*inner[0], **inner[1])
        if func._schema.is_mutable and func.__name__.partition(".")[0].endswith("_"):
            return None if result is None else args[0]
        is_fake = target.type == "fake"
        return tree_map(lambda t: cls(t) if is_fake and type(t) is Tensor else t, result)


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):

    def on_fake(*args, factory=factory, **kwargs):
        return OnFake(factory(*args, **kwargs | {"device": "cpu"}))

    library.impl(factory, on_fake, "PrivateUse1")


def record(out, device, dropout=0.0, clip=None):
    """The model and the loss name the device in each way that users' code does."""
    torch.manual_seed(0)
    x = torch.randn(100, 4, device="cpu").to(device)
    y = (x[:, 0] + x[:, 1] ** 2 > 1).long()
    class_weights = torch.ones(2, device=device) + torch.arange(2, device=device)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 6, device="cpu"), nn.Linear(6, 2, device="cpu")
            self.scale = torch.ones(4, device=device) / 2
            self.register_buffer("shift", torch.ones(4))

        def forward(self, x):
            x = x * self.scale + self.shift + torch.arange(4, device=device)
            x = self.first(x + torch.ones(4, device="cpu").to(str(device))).relu()
            if dropout and self.training:
                x = x * torch.empty_like(x).bernoulli_(1 - dropout)
            return self.last(x)

    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets, class_weights)

    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    loader = DataLoader(TensorDataset(x[:40], y[:40]), 10)
    recorder = None
    if out:
        more = [] if dropout or clip else ["trajectory", "flatness"]
        steps = [f"probes.{name}_series.steps=128" for name in ("gradient", "frozen")]
        few = "hessian.vectors", "covariance.points", "perturbation.draws", "along_training"
        recorder = Recorder(
            out, model, loss, loader, (x[40:], y[40:]), optimizer, epochs=2,
            measures=["information", *more],
            overrides=[*steps, *(f"probes.{key}=2" for key in few), "optimizer.noise_var=1e-4"],
        )  # fmt: skip
    for inputs, targets in [*loader, *loader]:
        if recorder:
            recorder.observe(inputs, targets)
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        for weight in model.parameters() if clip else ():
            weight.grad.clamp_(-clip, clip)
        optimizer.step()
    if recorder:
        recorder.finish()
    return model.first.weight.detach().cpu(), GENERATOR.get_state()


if __name__ == "__main__":
    record("cpu", "cpu")
    record("fake", FAKE)
    record("clipped", FAKE, clip=0.01)
    with FAKE:
        watched, alone = record("dropout", FAKE, dropout=0.5), record(None, FAKE, dropout=0.5)
    assert all(map(torch.equal, watched, alone)), "The Recorder changed the training."
