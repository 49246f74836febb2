# @package _global_
defaults:
  - tan_fig5_quick
