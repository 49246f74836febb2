# @package _global_
# Tan et al., Figure 2: norm bounds and the fBm bound against the training size.
defaults:
  - override /model: mlp

model:
  width: 1024
measures: [trajectory, norms]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100,tan_svhn
      data.n_train: ${tenths:${data.n_train}}

quick:
  model:
    width: 128
  hydra:
    sweeper:
      params:
        data.n_train: 64,128,256

# Without batch norm, the paper's rate would need more epochs than the cap.
medium:
  model:
    width: 256
  optimizer:
    lr: 0.05
  hydra:
    sweeper:
      params:
        data.n_train: 256,512,1024
