name: resnet18
_target_: gapscope.models.resnet.ResNet18
width: 64
dropout: 0.0
