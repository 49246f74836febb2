# The keys and their defaults are typed in pipeline/config/schema.py.
defaults:
  - gapscope_schema
  - _self_
  - data: digits
  - model: mlp
  - optimizer: sgd
  - launcher: local
  - optional site: default
  - task: null
  - experiment: null
  - regularizer: null
  - scale: quick
