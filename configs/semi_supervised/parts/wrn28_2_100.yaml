class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.WideResNet
    init_args:
      num_classes: 100
