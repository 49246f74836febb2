# @package _global_
defaults:
  - tan_fig3_quick
