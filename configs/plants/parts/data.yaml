# The paper's plants are private. `root` is your folder with labels.csv, images/ and masks/.
class_path: lightning_fax.recipes.MaskedImages
init_args:
  root: data/plants
  covariate: age
  covariate_size: 62
  flip: true # a mirrored plant has the same class
  batch_size: 32
  num_workers: 4
