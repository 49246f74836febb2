# @package _global_
# Training as the other keys have it.
