# @package _global_
# Tan et al., Figure 4: the Hurst parameter against the training size, from the runs of Figures 3
# and 11.
measures: [trajectory]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100,tan_svhn
      model: resnet18,vgg16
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
