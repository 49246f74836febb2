# @package _global_
# Tan et al., Figure 6: ResNet-18 against the learning rate.
defaults:
  - override /model: resnet18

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

# Images of 8×8 take a quarter of the time. The series has the authors' length, since the bound
# changes little here. Figures 6 to 8 share these runs.
medium:
  data:
    resize: 8
  model:
    width: 8
  probes:
    frozen_series:
      steps: 1000
  hydra:
    sweeper:
      params:
        optimizer.lr: 0.0025,0.01,0.04
