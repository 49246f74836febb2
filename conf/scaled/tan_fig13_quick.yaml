# @package _global_
defaults:
  - tan_fig7_quick
