# CIFAR-10, PreActResNet-18. Baseline: plain training.
# Compare it with the published 96.10 of mixup_fax.yaml. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/preactresnet18_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
