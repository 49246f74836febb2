# @package _global_
# Dong et al., Figure 7: width on MNIST. The widest run is the first of Figure 4.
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
      model.width: 16,32,64,128

# The run of width 32 is the first of Figure 4.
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
