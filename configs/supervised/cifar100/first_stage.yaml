# Long-tailed CIFAR-100. MiSLAS's first stage, which the other configs here start from: ResNet-32 with mixup.
# Published accuracy: 39.5. The long tail is our own draw, and half of the test images are kept for validation.
seed_everything: 0
model: ../parts/resnet32_100.yaml
data: ../parts/cifar100.yaml
trainer:
  max_epochs: 200
  default_root_dir: runs/supervised
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/supervised/cifar100, filename: first_stage, enable_version_counter: false}
fax:
  focus:
    class_path: lightning_fax.focus.MixUp
    init_args:
      num_classes: 100
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
