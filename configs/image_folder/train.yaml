# Step 1 of 3: train on your own images. Set their folder in parts/data.yaml, or with `--data.train FOLDER`.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer:
  max_epochs: 10
  default_root_dir: runs/image_folder
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/image_folder, filename: plain} # a second run saves plain-v1.ckpt
