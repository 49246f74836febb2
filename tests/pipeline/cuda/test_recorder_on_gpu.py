import numpy as np
import torch
from gapscope.pipeline import Recorder, load
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def test_a_recorder_follows_a_model_that_relies_on_the_gpu_as_the_default_device(gpu):
    class Net(nn.Linear):
        def forward(self, x):
            # It also draws on the CPU, so a replay needs both generators.
            noise = torch.rand(x.shape[1], device="cpu").to(x.device) if self.training else 0
            return super().forward(x + torch.arange(6) / 6 + noise)

    def loss(outputs, y):
        return nn.functional.cross_entropy(outputs, y, torch.tensor([1.0, 2.0]))

    torch.manual_seed(0)
    with torch.device("cuda"):
        x, model = torch.randn(80, 6), Net(6, 2)
        y, optimizer = (x[:, 0] > 0).long(), torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(TensorDataset(x[:40], y[:40]), 20)
        keys = {"epochs": 1, "measures": ["information", "certificates"]}
        recorder = Recorder("study", model, loss, loader, (x[40:], y[40:]), optimizer, **keys)
        for batch in loader:
            recorder.observe(*batch)
            optimizer.zero_grad()
            loss(model(batch[0]), batch[1]).backward()
            optimizer.step()
        recorder.finish()
    summary = load("study").summary.set_index("measure")
    assert not (summary.status == "failed").any()
    assert np.isfinite(summary["mean"][["bound_logdet", "risk_holdout"]]).all()
