class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.SmallConvNet
    init_args:
      channels: 1
  lr: 0.03
