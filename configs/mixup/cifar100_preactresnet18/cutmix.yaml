# CIFAR-100, PreActResNet-18. Baseline: CutMix throughout.
# Published accuracy, as the mean of five runs: 79.78. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/preactresnet18_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.CutMix
    init_args:
      num_classes: 100
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
