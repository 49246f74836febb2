# @package _global_
# Tan et al., Figure 7: ResNet-18 against the batch size.
defaults:
  - override /model: resnet18

measures: [trajectory]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100,tan_svhn
      train.batch_size: 32,64,128,256,512,1024,2048

quick:
  model:
    width: 4
  hydra:
    sweeper:
      params:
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
        train.batch_size: 32,64,128
