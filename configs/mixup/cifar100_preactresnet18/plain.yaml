# CIFAR-100, PreActResNet-18. Baseline: plain training.
seed_everything: 0
model: ../parts/preactresnet18_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
