# @package _global_
# Dong et al.'s MNIST task, with an MLP 196-128-10.
defaults:
  - override /data: mnist
  - override /model: mlp

data:
  n_train: 5000
  resize: 14
model:
  width: 128
optimizer:
  lr: 0.01
  noise_var: 1e-5
train:
  batch_size: 50
  epochs: 100
seeds: 100
measures: [information, kernel]
analysis:
  published_widths: mnist

# A tenth of the examples and a narrower net.
quick:
  data:
    n_train: 500
    n_test: 1000
  model:
    width: 32
  train:
    epochs: 60
  seeds: 10
  probes:
    covariance:
      points: 8
      tolerance: 0.05
    hessian:
      vectors: 8
    seed_distances:
      points: 20

# The paper's settings with the fewest seeds that `kernel` takes.
medium:
  seeds: 10
