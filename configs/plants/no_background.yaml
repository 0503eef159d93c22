# Plants. Baseline: never with the background.
# Published accuracy with and without background, as the best of three runs: 33.02 and 65.42. The paper's data is private.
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
      value: 0.0
