# CIFAR-100, PreActResNet-18. Baseline: plain training.
# Compare it with the published 79.60 of mixup_fax.yaml. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/preactresnet18_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
