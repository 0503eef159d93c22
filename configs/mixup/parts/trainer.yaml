max_epochs: 250
limit_val_batches: 0
default_root_dir: runs/mixup
