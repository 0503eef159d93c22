# 200 rounds of 50 steps.
max_epochs: 200
default_root_dir: runs/supervised
