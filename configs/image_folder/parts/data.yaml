# One subfolder of images a class. Add `val:` and `test:` folders if you have them; otherwise 15% is held out for each.
class_path: lightning_fax.recipes.ImageFolders
init_args:
  train: data/images
  # A checkpoint keeps the next three, so later commands need not repeat them.
  # image_size: 224
  # resize: squash # or pad, which keeps proportions, or crop, which loses the edges
  # flip: false # turn it on if a mirrored image always has the same class
  batch_size: 32
  num_workers: 2
