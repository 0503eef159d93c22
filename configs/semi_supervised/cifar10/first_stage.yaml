# Semi-supervised long-tailed CIFAR-10. FixMatch with the logit-adjusted loss, which the SelMix configs here start from.
# Published: a mean recall of 80.1, and a min recall of 69.3.
# The authors train for 1,048,576 steps, with a BatchNorm momentum of 0.001 and their own list of distortions.
seed_everything: 0
model:
  class_path: lightning_fax.recipes.FixMatch
  init_args:
    network:
      class_path: lightning_fax.recipes.WideResNet
      init_args:
        num_classes: 10
    logit_adjusted: true
    threshold: 0.95
    lr: 0.03
data: ../parts/cifar10_with_views.yaml
trainer:
  max_steps: 250000
  check_val_every_n_epoch: 50
  default_root_dir: runs/semi_supervised
  callbacks:
    - class_path: lightning.pytorch.callbacks.EMAWeightAveraging
      init_args: {decay: 0.999}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/semi_supervised/cifar10, filename: first_stage, save_on_train_epoch_end: true, enable_version_counter: false}
