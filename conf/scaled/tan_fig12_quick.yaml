# @package _global_
defaults:
  - tan_fig6_quick
