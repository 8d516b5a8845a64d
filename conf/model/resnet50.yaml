defaults:
  - resnet18

blocks: [3, 4, 6, 3]
bottleneck: true
usual_weights: timm/resnet50.a1_in1k
