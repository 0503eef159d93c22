# Step 2 of 3: fine-tune for the worst class.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer:
  max_epochs: 20
  default_root_dir: runs/image_folder
selmix:
  objective: min_recall
  init_from: runs/image_folder/plain.ckpt
  best_path: runs/image_folder/selmix.ckpt # each run replaces this file
  lr: 0.003
