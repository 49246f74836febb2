name: vgg16
_target_: gapscope.models.vgg.VGG16
width: 64
dropout: 0.0
