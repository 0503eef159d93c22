# Any torchvision classifier, or a timm one such as timm/resnet18.a1_in1k.
class_path: lightning_fax.recipes.ImageClassifier
init_args:
  architecture: resnet18
  pretrained: true
  lr: 0.003
  milestones: [7]
