# CIFAR-10, PreActResNet-18. Baseline: plain training.
seed_everything: 0
model: ../parts/preactresnet18_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
