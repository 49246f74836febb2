# @package _global_
# Label noise on the digits that ship with scikit-learn, with SGD and SGLD.
model:
  width: 64
optimizer:
  lr: 0.05
  noise_var: ${gapscope.default:1e-4}  # for SGLD. SGD's bounds still take their best
train:
  epochs: 60
  shared_init: true
seeds: 30
measures: [certificates, information, kernel]

hydra:
  sweeper:
    params:
      optimizer: sgd,sgld
      data.label_noise: 0,0.2,0.4
