# Plants. FaX with blending.
# Published accuracy with and without background, as the best of three runs: 62.22 and 48.87. The paper's data is private.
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
  strategy: blend
