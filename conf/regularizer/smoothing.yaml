# @package _global_
train:
  label_smoothing: 0.1
