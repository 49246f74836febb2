# @package _global_
# Dong et al.'s regression, with an MLP 10-10-1.
defaults:
  - override /data: synthetic
  - override /model: mlp

data:
  n_train: 100
model:
  width: 10
optimizer:
  lr: 0.001
  noise_var: 1e-3
train:
  batch_size: 10
  epochs: 50
seeds: 100
measures: [information, kernel]
analysis:
  published_widths: synthetic

# Fewer seeds. The task itself is small.
quick:
  seeds: 20
