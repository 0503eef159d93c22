# CIFAR-100, PyramidNet-200. Baseline: plain training.
seed_everything: 0
model: ../parts/pyramidnet200_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
