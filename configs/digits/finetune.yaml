# Step 2 of 3: fine-tune for the worst class.
#   lightning-fax fit --config configs/digits/finetune.yaml
seed_everything: 0
model: parts/model.yaml
data:
  class_path: lightning_fax.recipes.LongTailedDigits
trainer:
  max_epochs: 20
  log_every_n_steps: 20
  default_root_dir: runs/digits
selmix:
  objective: min_recall
  init_from: runs/digits/plain.ckpt
  best_path: runs/digits/selmix.ckpt
  lr: 0.03
  steps_per_epoch: 20
