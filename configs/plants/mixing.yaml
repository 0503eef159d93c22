# Plants. FaX with mixing.
# Published accuracy with and without background, as the best of three runs: 64.55 and 54.12. The paper's data is private.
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
  strategy: mix
