# FaX on digits whose colour gives away the class in training. It needs no download.
#   lightning-fax fit --config configs/digits/fax.yaml
seed_everything: 0
model:
  class_path: lightning_fax.recipes.Classifier
  init_args:
    network:
      class_path: lightning_fax.recipes.SmallConvNet
    lr: 0.03
data:
  class_path: lightning_fax.recipes.ColoredDigits
trainer:
  max_epochs: 20
  log_every_n_steps: 10
  default_root_dir: runs/digits
fax:
  focus:
    class_path: lightning_fax.focus.RandomColor
