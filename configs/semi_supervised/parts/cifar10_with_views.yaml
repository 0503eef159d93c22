class_path: lightning_fax.recipes.LongTailedCIFAR
init_args:
  num_classes: 10
  imbalance: 100
  largest: 1500
  unlabeled_largest: 3000
  batch_size: 64
  num_workers: 4
  unlabeled_ratio: 2
