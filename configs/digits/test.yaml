# Step 3 of 3: score on test data. Add `--ckpt_path runs/digits/plain.ckpt` for the scores before fine-tuning.
#   lightning-fax test --config configs/digits/test.yaml
seed_everything: 0
model: parts/model.yaml
data:
  class_path: lightning_fax.recipes.LongTailedDigits
trainer:
  default_root_dir: runs/digits
ckpt_path: runs/digits/selmix.ckpt
