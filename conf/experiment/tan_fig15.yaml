# @package _global_
# Tan et al., Figure 15: width and depth of a NiN on CIFAR-100.
defaults:
  - override /task: tan_cifar100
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

# A higher rate, which reaches the stopping loss in a tenth of the epochs. The figure shows no Hessian.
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
  hydra:
    sweeper:
      params:
        model.depth: 2,3,4
        model.width: 32,48,64
