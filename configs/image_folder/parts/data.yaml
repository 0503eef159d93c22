# One subfolder of images a class. Add `val:` and `test:` folders if you have them; otherwise 15% is held out for each.
class_path: lightning_fax.recipes.ImageFolders
init_args:
  train: data/images
  image_size: 224
  batch_size: 32
  num_workers: 2
