import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gapscope.pipeline import Recorder
from gapscope.pipeline.support.errors import UserError
from torch import nn


def assert_same(found, expected):
    assert found.status.equals(expected.status)
    assert not (found.status == "failed").any()
    np.testing.assert_allclose(found["mean"], expected["mean"], rtol=2e-3, atol=1e-6)


def test_a_model_on_another_device_is_measured_as_on_the_cpu(summary):
    script = Path(__file__).with_name("loops_on_a_fake_device.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "The model trains on fake, and is measured on the CPU." in done.stdout
    assert_same(summary("fake"), summary("cpu"))
    assert summary("fake")["mean"][["bound_logdet", "hessian_trace"]].notna().all()
    # The replay repeats the device's own dropout masks, and still finds a step that is not plain.
    assert np.isfinite(summary("dropout")["mean"]["bound_logdet"])
    assert "clipping" in summary("clipped").note["bound_logdet"]


def test_a_default_device_changes_nothing(data, mlp, summary):
    """Any tensor that the Recorder made on the meta device would have no values."""
    for default in ("cpu", "meta"):
        torch.manual_seed(0)
        model, loss, (train, test) = mlp(), nn.CrossEntropyLoss(), data
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        keys = {"epochs": 1, "batch_size": 10, "measures": ["information", "norms"]}
        with torch.device(default):
            recorder = Recorder(default, model, loss, train, test, optimizer, **keys)
            for x, y in zip(*(part.split(10) for part in train), strict=True):
                recorder.observe(x, y)
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()
            recorder.finish()
            assert torch.get_default_device().type == default
    assert_same(summary("meta"), summary("cpu"))


def test_a_loop_with_float64_as_its_default_is_measured_alike(data, mlp, summary, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    for name, dtype in {"single": torch.float32, "double": torch.float64}.items():
        torch.manual_seed(0)
        model, loss = mlp().to(dtype), nn.CrossEntropyLoss()
        train, test = ((x.to(dtype), y) for x, y in data)
        torch.set_default_dtype(dtype)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        keys = {"epochs": 1, "batch_size": 10, "measures": ["information"]}
        recorder = Recorder(name, model, loss, train, test, optimizer, **keys)
        for x, y in zip(*(part.split(10) for part in train), strict=True):
            recorder.observe(x, y)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
        recorder.finish()
        assert torch.get_default_dtype() == dtype
    assert_same(summary("double"), summary("single"))


def test_a_model_without_weights_is_refused(data, mlp):
    with pytest.raises(UserError, match="meta device"):
        Recorder("study", mlp().to("meta"), nn.CrossEntropyLoss(), *data)
