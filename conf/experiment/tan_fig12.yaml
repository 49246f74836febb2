# @package _global_
# Tan et al., Figure 12: VGG-16 against the learning rate.
defaults:
  - override /model: vgg16

measures: [trajectory]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100,tan_svhn
      optimizer.lr: 1e-4,5e-4,1e-3,5e-3,1e-2

quick:
  model:
    width: 4
  hydra:
    sweeper:
      params:
        optimizer.lr: 0.01,0.03,0.1

# The series has the authors' length, as in Figures 6 and 7.
medium:
  model:
    width: 8
  probes:
    frozen_series:
      steps: 1000
  hydra:
    sweeper:
      params:
        optimizer.lr: 0.0025,0.01,0.04
