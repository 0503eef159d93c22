# CIFAR-100, PreActResNet-18. CutMix that fades out.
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
    class_path: lightning_fax.schedules.PiecewiseLinear
    init_args:
      points: [[0.8, 0.25]]
