# @package _global_
# Tan et al.'s training, on whatever data is chosen. The epochs are a cap.
optimizer:
  lr: 0.01
train:
  batch_size: 64
  stop_loss: 0.01
  epochs: 1000
seeds: 3

# Few small images, a higher rate, an earlier stop and short series.
quick:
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

# The paper's rate, batch size and stopping loss, on fewer and smaller images, with shorter series.
medium:
  data:
    n_train: 1024
    n_test: 5000
    resize: 16
  seeds: 4
  probes:
    gap:
      points: 2
    loss_vectors:
      points: 12
    gradient_series:
      steps: 64
    frozen_series:
      steps: 200
