# CIFAR-100, PyramidNet-200. Mixup that fades out.
# Published accuracy, as the best of two runs: 84.51. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/pyramidnet200_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.MixUp
    init_args:
      num_classes: 100
  schedule:
    class_path: lightning_fax.schedules.PiecewiseLinear
    init_args:
      points: [[0.8, 0.5]]
