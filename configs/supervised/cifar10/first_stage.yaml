# Long-tailed CIFAR-10. MiSLAS's first stage, which the other configs here start from: ResNet-32 with mixup.
# Published accuracy: 72.8. The long tail is our own draw, and half of the test images are kept for validation.
seed_everything: 0
model: ../parts/resnet32_10.yaml
data: ../parts/cifar10.yaml
trainer:
  max_epochs: 200
  default_root_dir: runs/supervised
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/supervised/cifar10, filename: first_stage, enable_version_counter: false}
fax:
  focus:
    class_path: lightning_fax.focus.MixUp
    init_args:
      num_classes: 10
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
