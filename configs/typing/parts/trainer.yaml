max_epochs: 35
default_root_dir: runs/typing
