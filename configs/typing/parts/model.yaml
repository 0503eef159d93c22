class_path: lightning_fax.recipes.ImageClassifier
init_args:
  architecture: resnet18
  pretrained: true
  optimizer: adam
  lr: 1.0e-4
  weight_decay: 1.0e-6
