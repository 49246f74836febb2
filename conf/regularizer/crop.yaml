# @package _global_
train:
  augment: [crop]
