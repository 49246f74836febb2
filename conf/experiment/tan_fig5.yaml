# @package _global_
# Tan et al., Figure 5: width and depth of a NiN on SVHN.
defaults:
  - override /task: tan_svhn
  - override /model: nin

measures: [trajectory, norms, flatness]

hydra:
  sweeper:
    params:
      model.depth: 2,3,4,5,6,7
      model.width: 150,200,250,300,350,400

quick:
  probes:
    perturbation:
      draws: 3
  hydra:
    sweeper:
      params:
        model.depth: 2,3,4
        model.width: 16,24,32

# A higher rate, to reach the stopping loss sooner. The figure shows nothing of the Hessian.
medium:
  seeds: 3
  optimizer:
    lr: 0.1
  probes:
    perturbation:
      draws: 3
      examples: 256
    hessian:
      vectors: 2
    top_eigenvalue:
      examples: 64
      tolerance: 0.1
    frozen_series:
      steps: 1000
  hydra:
    sweeper:
      params:
        model.depth: 2,3,4
        model.width: 32,48,64
