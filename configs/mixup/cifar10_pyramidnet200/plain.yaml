# CIFAR-10, PyramidNet-200. Baseline: plain training.
# Compare it with the published 97.47 of mixup_fax.yaml. Our images are scaled to [-2, 2], not standardised by channel.
seed_everything: 0
model: ../parts/pyramidnet200_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
