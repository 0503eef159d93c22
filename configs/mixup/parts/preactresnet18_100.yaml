class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.PreActResNet18
    init_args:
      num_classes: 100
      mixup_variant: true
  lr: 0.2
  milestones: [100, 150]
