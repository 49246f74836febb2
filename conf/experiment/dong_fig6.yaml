# @package _global_
# Dong et al., Figure 6: label noise on CIFAR-10.
defaults:
  - override /task: dong_cifar10

optimizer:
  noise_var: 1e-6
train:
  epochs: 400
measures: [information]

hydra:
  sweeper:
    params:
      data.label_noise: 0,0.2,0.4,0.6

# Long enough to start fitting the wrong labels.
quick:
  train:
    epochs: 250
  seeds: 3
  hydra:
    sweeper:
      params:
        data.label_noise: 0,0.2,0.6

# The paper's runs, with fewer seeds.
medium:
  seeds: 3
