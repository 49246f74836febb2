name: transformer
_target_: gapscope.models.transformer.Transformer
width: 64
depth: 1
heads: 4
layer_norm: true
dropout: 0.0
