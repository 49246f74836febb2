name: mlp
_target_: gapscope.models.mlp.MLP
width: 128
depth: 1
dropout: 0.0
