max_epochs: 24
default_root_dir: runs/plants
