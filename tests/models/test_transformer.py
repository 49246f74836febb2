import gapscope.pipeline as gapscope
import numpy as np
import pytest
import torch
from gapscope.models.transformer import Transformer
from gapscope.pipeline.config.schema import DataConfig
from gapscope.pipeline.data.loading import identity, load_dataset
from torch import nn


def test_it_computes_what_torchs_own_encoder_layers_do():
    torch.manual_seed(0)
    net = Transformer((5,), 3, vocabulary=7, width=8, depth=2, heads=2).double()
    x = torch.randint(7, (4, 5))
    hidden = net.tokens[x] + net.positions
    for block in net.blocks:
        layer = nn.TransformerEncoderLayer(
            8, 2, 32, 0.0, batch_first=True, norm_first=True
        ).double()
        maps = block.query, block.key, block.value
        layer.self_attn.in_proj_weight.data = torch.cat([each.weight for each in maps])
        layer.self_attn.out_proj.weight = block.output.weight
        layer.linear1, layer.linear2 = (m for m in block.perceptron if isinstance(m, nn.Linear))
        hidden = layer(hidden)
    torch.testing.assert_close(net(x), net.head(net.norm(hidden[:, -1])))


def test_modular_addition_has_every_pair_once_with_its_sum():
    data = load_dataset(DataConfig("modular", modulus=11))
    x, y = torch.cat([data.x, data.x_test]), torch.cat([data.y, data.y_test])
    assert (len(data.x), len(data.x_test), data.num_outputs) == (97, 24, 11)
    assert len(np.unique(x, axis=0)) == 121
    assert data.token_range == (0, 10)
    assert torch.equal(y, (x[:, 0] + x[:, 1]) % 11)


def test_each_modulus_is_other_data():
    first, second = (DataConfig("modular", modulus=p, n_train=9, n_test=4) for p in (7, 11))
    assert identity(first) != identity(second)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data=digits model=transformer", "takes integer tokens"),
        ("data=modular model=mlp", "Use model=transformer"),
        ("data=modular model=transformer model.heads=3", "not a multiple of the 3 heads"),
        ("data=digits data.modulus=7", "data.modulus does not apply"),
    ],
)
def test_a_model_that_does_not_fit_its_data_is_refused(keys, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gapscope.run([*keys.split(), f"out={tmp_path}/study", f"store={tmp_path}/runs"])
