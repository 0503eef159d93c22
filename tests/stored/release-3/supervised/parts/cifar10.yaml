class_path: lightning_fax.recipes.LongTailedCIFAR
init_args:
  num_classes: 10
  imbalance: 100
  batch_size: 128
  num_workers: 4
