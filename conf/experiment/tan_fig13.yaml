# @package _global_
# Tan et al., Figure 13: VGG-16 against the batch size.
defaults:
  - override /model: vgg16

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
        train.batch_size: 32,64,128
