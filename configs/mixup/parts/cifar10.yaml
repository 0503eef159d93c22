class_path: lightning_fax.recipes.CIFAR
init_args:
  num_classes: 10
  batch_size: 128
  num_workers: 4
