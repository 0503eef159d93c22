# The plants recipe on a stand-in: digits on photographs that give away the class. It needs no download.
seed_everything: 0
model:
  class_path: lightning_fax.recipes.ImageClassifier
  init_args:
    architecture: resnet18
    pretrained: false
    lr: 0.01
data:
  class_path: lightning_fax.recipes.DigitsOnPhotos
  init_args:
    covariate: age
    covariate_size: 62
trainer:
  max_epochs: 8
  log_every_n_steps: 10
  default_root_dir: runs/plants
fax:
  focus:
    class_path: lightning_fax.focus.Foreground
    init_args:
      mask_key: -1
  drop_keys: [-1]
  strategy: mix
