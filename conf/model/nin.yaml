name: nin
_target_: gapscope.models.nin.NiN
width: 150
depth: 2
dropout: 0.0
