# CIFAR-10, PyramidNet-200. Baseline: plain training.
seed_everything: 0
model: ../parts/pyramidnet200_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
