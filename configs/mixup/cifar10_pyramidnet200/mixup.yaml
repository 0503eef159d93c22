# CIFAR-10, PyramidNet-200. Baseline: mixup throughout.
# Published accuracy, as the best of two runs: 97.36. Our images are scaled to [-2, 2], not standardised by channel.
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
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
