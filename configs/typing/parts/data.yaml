# The paper's hands are private. `root` is your folder with labels.csv, images/ and masks/.
class_path: lightning_fax.recipes.MaskedImages
init_args:
  root: data/typing
  backgrounds: data/backgrounds
  batch_size: 32
  num_workers: 4
