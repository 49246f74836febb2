# @package _global_
# Tan et al., Figure 10: the Hurst parameter against the number of coordinates.
defaults:
  - override /model: resnet18

# 210,000 for each of the three seeds, twice the hundredth that the paper finds enough. A run's
# series then take 5 GB of memory, and all 11 million coordinates would take 270 GB.
probes:
  noise_series:
    series: 630000
  frozen_series:
    series: 630000
measures: [trajectory]

hydra:
  sweeper:
    params:
      task: tan_cifar10,tan_cifar100
      train.batch_size: 64,512

quick:
  model:
    width: 4
  hydra:
    sweeper:
      params:
        train.batch_size: 16,64

# The runs of Figure 7. Each of the four seeds records all 176,000 coordinates.
medium:
  data:
    resize: 8
  model:
    width: 8
  probes:
    noise_series:
      series: 720000
    frozen_series:
      series: 720000
  hydra:
    sweeper:
      params:
        train.batch_size: 64,128
