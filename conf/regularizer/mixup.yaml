# @package _global_
train:
  mixup: 0.2
