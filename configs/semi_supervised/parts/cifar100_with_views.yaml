class_path: lightning_fax.recipes.LongTailedCIFAR
init_args:
  num_classes: 100
  imbalance: 10
  largest: 150
  unlabeled_largest: 300
  batch_size: 64
  num_workers: 4
  unlabeled_ratio: 2
