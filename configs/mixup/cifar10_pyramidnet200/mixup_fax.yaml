# CIFAR-10, PyramidNet-200. Mixup that fades out.
seed_everything: 0
model: ../parts/pyramidnet200_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.MixUp
    init_args:
      num_classes: 10
  schedule:
    class_path: lightning_fax.schedules.PiecewiseLinear
    init_args:
      points: [[0.8, 0.5]]
