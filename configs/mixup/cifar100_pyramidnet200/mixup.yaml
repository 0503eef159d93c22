# CIFAR-100, PyramidNet-200. Baseline: mixup throughout.
# Published accuracy, as the best of two runs: 83.13. Our images are scaled to [-2, 2], not standardised by channel.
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
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
