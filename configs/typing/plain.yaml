# Typing. Baseline: always on a random background.
# The paper's Table 10 has its scores, on private data. No image is mirrored, since that would change the key.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Foreground
    init_args:
      mask_key: -1
  drop_keys: [-1]
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 1.0
