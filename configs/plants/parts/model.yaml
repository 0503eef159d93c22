class_path: lightning_fax.recipes.ImageClassifier
init_args:
  architecture: resnet18
  pretrained: true
  lr: 0.001
