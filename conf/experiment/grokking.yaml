# @package _global_
# Grokking (Power et al., 2022): a small transformer fits its part of an addition table at once, and
# learns the rest much later, if weight decay makes it.
defaults:
  - override /data: modular
  - override /model: transformer
  - override /optimizer: adamw

data:
  n_train: 1200
model:
  layer_norm: false
optimizer:
  lr: 0.003
  betas: [0.9, 0.98]
train:
  batch_size: full
  epochs: 1500
seeds: 4
measures: [norms, flatness]
probes:
  along_training: 20
  along_spacing: log
  perturbation:
    draws: 3
  hessian:
    vectors: 16

hydra:
  sweeper:
    params:
      optimizer.weight_decay: 0,2
