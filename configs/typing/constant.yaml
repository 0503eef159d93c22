# Typing. Baseline: a constant alpha.
# The paper has no such run, and its data is private.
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
      value: 0.5
