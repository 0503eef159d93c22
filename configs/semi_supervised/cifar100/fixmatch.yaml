# Semi-supervised long-tailed CIFAR-100. Baseline: FixMatch.
# The authors give no figure for it beside their code.
# The authors train for 1,048,576 steps, with a BatchNorm momentum of 0.001 and their own list of distortions.
seed_everything: 0
model:
  class_path: lightning_fax.recipes.FixMatch
  init_args:
    network:
      class_path: lightning_fax.recipes.WideResNet
      init_args:
        num_classes: 100
    logit_adjusted: false
    threshold: 0.95
    lr: 0.03
data: ../parts/cifar100_with_views.yaml
trainer:
  max_steps: 250000
  check_val_every_n_epoch: 50
  default_root_dir: runs/semi_supervised
  callbacks:
    - class_path: lightning.pytorch.callbacks.EMAWeightAveraging
      init_args: {decay: 0.999}
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/semi_supervised/cifar100, filename: fixmatch, save_on_train_epoch_end: true, enable_version_counter: false}
