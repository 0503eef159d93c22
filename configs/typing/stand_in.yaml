# The typing recipe on a stand-in: digits pasted on random photographs. It needs no download.
seed_everything: 0
model:
  class_path: lightning_fax.recipes.ImageClassifier
  init_args:
    architecture: resnet18
    pretrained: false
    optimizer: adam
    lr: 0.001
data:
  class_path: lightning_fax.recipes.DigitsOnPhotos
  init_args:
    paste: true
trainer:
  max_epochs: 8
  log_every_n_steps: 10
  default_root_dir: runs/typing
fax:
  focus:
    class_path: lightning_fax.focus.Foreground
    init_args:
      mask_key: -1
  drop_keys: [-1]
  strategy: random_blend
  duration: 3
