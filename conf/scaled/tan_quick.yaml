# @package _global_
# What the quick forms of Tan et al.'s experiments share: few small images and short series.
data:
  n_train: 256
  n_test: 1000
  resize: 8
optimizer:
  lr: 0.03
train:
  batch_size: 32
  stop_loss: 0.3
  epochs: 400
probes:
  gap:
    points: 4
  loss_vectors:
    points: 6
  gradient_series:
    steps: 64
    series: 768
  noise_series:
    series: 768
  frozen_series:
    steps: 100
    series: 768
