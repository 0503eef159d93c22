# One subfolder of images a class. Add `val:` and `test:` folders if you have them; otherwise 15% is held out for each.
class_path: lightning_fax.recipes.ImageFolders
init_args:
  train: data/images
  stable_split: true # an image keeps its split when photos are added
  image_size: 224
  resize: crop # or pad or squash, which keep all of a tall photo
  flip: true # turn it off where left and right tell classes apart
  batch_size: 32
  num_workers: 2
