# Skin lesions from one folder and its published table, split by lesion. docs/images.md says where to get them.
# The images are small and the epochs few, so that one CPU core trains it. No medical device.
seed_everything: 0
model:
  class_path: lightning_fax.recipes.ImageClassifier
  init_args: {architecture: timm/resnet18.a1_in1k, optimizer: adam, lr: 0.001, weight_decay: 0, milestones: [3]}
data:
  class_path: lightning_fax.recipes.ImageTable
  init_args:
    images: data/ham10000/images
    table: data/ham10000/HAM10000_metadata.csv
    file_column: image_id
    label_column: dx
    group_column: sex
    keep_together: lesion_id
    rename:
      akiec: actinic keratosis
      bcc: basal cell carcinoma
      bkl: benign keratosis
      df: dermatofibroma
      mel: melanoma
      nv: nevus
      vasc: vascular lesion
    image_size: 96
    flip: true # a mirrored lesion has the same diagnosis. Remove this line unless that holds for your classes
    batch_size: 64
trainer:
  max_epochs: 4
  default_root_dir: runs/ham10000
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/ham10000, filename: plain} # a second run saves plain-v1.ckpt
