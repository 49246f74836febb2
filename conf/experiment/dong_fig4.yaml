# @package _global_
# Dong et al., Figure 4: label noise on MNIST. The rate is that of the authors' code.
defaults:
  - override /task: dong_mnist

optimizer:
  lr: 0.02
  noise_var: 1e-6
train:
  epochs: 1000
measures: [information]

hydra:
  sweeper:
    params:
      data.label_noise: 0,0.2,0.4,0.6

# Long enough to start fitting the wrong labels.
quick:
  train:
    epochs: 200
  seeds: 3

# The paper's runs, with fewer seeds and fewer whole-set log-dets.
medium:
  seeds: 3
  probes:
    covariance:
      points: 12
      tolerance: 0.02
