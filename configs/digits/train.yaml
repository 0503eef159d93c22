# Step 1 of 3: plain training on long-tailed digits. It needs no download.
#   lightning-fax fit --config configs/digits/train.yaml
seed_everything: 0
model: parts/model.yaml
data:
  class_path: lightning_fax.recipes.LongTailedDigits
trainer:
  max_epochs: 25
  log_every_n_steps: 1
  default_root_dir: runs/digits
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/digits, filename: plain, enable_version_counter: false}
