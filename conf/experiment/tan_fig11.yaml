# @package _global_
# Tan et al., Figure 11: VGG-16 against the training size.
defaults:
  - override /model: vgg16

measures: [trajectory]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100,tan_svhn
      data.n_train: ${tenths:${data.n_train}}

quick:
  model:
    width: 4
  hydra:
    sweeper:
      params:
        data.n_train: 64,128,256

medium:
  model:
    width: 8
  hydra:
    sweeper:
      params:
        data.n_train: 256,512,1024
