# @package _global_
# Plain SGD against SAM, label smoothing, mixup and random crops, one at a time, on MNIST.
defaults:
  - override /data: mnist

data:
  n_train: 2000
  resize: 14
optimizer:
  lr: 0.1
train:
  epochs: 100
seeds: 20
measures: [certificates, norms, flatness]

hydra:
  sweeper:
    params:
      regularizer: none,sam,smoothing,mixup,crop
