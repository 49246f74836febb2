name: cnn
_target_: gapscope.models.cnn.CNN
width: 32
dropout: 0.0
