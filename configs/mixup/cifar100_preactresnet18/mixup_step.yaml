# CIFAR-100, PreActResNet-18. Baseline: mixup, then clean batches from half way.
# Compare it with the published 79.60 of mixup_fax.yaml. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/preactresnet18_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.MixUp
    init_args:
      num_classes: 100
  schedule:
    class_path: lightning_fax.schedules.Step
    init_args:
      at: 0.5
