max_epochs: 100
limit_val_batches: 0
default_root_dir: runs/colored_mnist
