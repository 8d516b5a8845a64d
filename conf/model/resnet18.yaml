defaults:
  - resnet20

blocks: [2, 2, 2, 2]
width: 64
stem: large
usual_weights: timm/resnet18.a1_in1k
