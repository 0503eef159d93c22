# SelMix with the published settings. Run first_stage.yaml before it.
# For another of the paper's objectives, add `--selmix.objective NAME`.
seed_everything: 0
model: ../parts/wrn28_2_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
selmix:
  objective: min_recall
  init_from: runs/semi_supervised/cifar100/first_stage.ckpt
  unlabeled: unlabeled
  lr: 3.0e-4
  freeze_backbone: false
  sampling:
    class_path: lightning_fax.sampling.Softmax
  smoothing: 0.0
  offsets: false
  batch_size: 128
