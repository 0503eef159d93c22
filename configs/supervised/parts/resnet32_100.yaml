class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.ResNet32
    init_args:
      num_classes: 100
  lr: 0.1
  warmup_epochs: 5
  milestones: [160, 180]
  weight_decay: 2.0e-4
