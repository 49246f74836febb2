# @package _global_
# Dong et al.'s CIFAR-10 task, with a CNN of 47,642 parameters.
defaults:
  - override /data: cifar10
  - override /model: cnn

data:
  n_train: 5000
  resize: 16
model:
  width: 32
optimizer:
  lr: 0.01
  noise_var: 1e-5
train:
  batch_size: 50
  epochs: 100
seeds: 100
measures: [information, kernel]
analysis:
  published_widths: cifar10

# Few small images and a narrow net, with a higher rate so that it learns in time.
quick:
  data:
    n_train: 200
    n_test: 500
    resize: 8
  model:
    width: 12
  optimizer:
    lr: 0.05
  train:
    epochs: 120
  seeds: 10
  probes:
    covariance:
      points: 8
      tolerance: 0.05
    hessian:
      vectors: 8
    seed_distances:
      points: 20

# The paper's runs, with sparser probes and just enough seeds for `kernel`.
medium:
  data:
    n_test: 2000
  seeds: 10
  probes:
    gap:
      points: 11
    covariance:
      points: 6
      tolerance: 0.05
    hessian:
      vectors: 16
