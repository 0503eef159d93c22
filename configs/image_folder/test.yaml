# Step 3 of 3: score on test data, with `lightning-fax test`.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer:
  default_root_dir: runs/image_folder
ckpt_path: runs/image_folder/selmix.ckpt
