# CIFAR-100, PyramidNet-200. Baseline: plain training.
# Compare it with the published 84.51 of mixup_fax.yaml. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/pyramidnet200_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
