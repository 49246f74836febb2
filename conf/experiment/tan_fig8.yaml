# @package _global_
# Tan et al., Figure 8: momentum and weight decay.
defaults:
  - override /task: tan_cifar10
  - override /model: resnet18

measures: [trajectory]

hydra:
  sweeper:
    params:
      optimizer.momentum: 0,0.9
      optimizer.weight_decay: 0,1e-4
      optimizer.lr: 1e-3,1e-2
      train.batch_size: 32,64,128,256

quick:
  model:
    width: 4
  hydra:
    sweeper:
      params:
        optimizer.lr: 0.01,0.03
        train.batch_size: 16,32,64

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
        optimizer.lr: 0.01
        train.batch_size: 64,128
