# SelMix with its authors' settings. Run first_stage.yaml before it.
# Published: the lower of head and tail recall rises from 32.2 to 56.4. For mean recall (55.7 to 56.1), add
# `--selmix.objective mean_recall --selmix.sampling.s 1`.
# Unlike in the authors' code, anchors and partners share one batch's statistics, the gain takes the mean of beta,
# and the best round on validation data is kept.
# For another of the paper's objectives, add `--selmix.objective NAME`.
seed_everything: 0
model: ../parts/wrn28_2_100.yaml
data: ../parts/cifar100.yaml
trainer: ../parts/trainer.yaml
selmix:
  objective:
    class_path: lightning_fax.objectives.MinHeadTailRecall
    init_args:
      sharpness: 50
  init_from: runs/semi_supervised/cifar100/first_stage.ckpt
  unlabeled: unlabeled
  lr: 3.0e-4
  freeze_backbone: false
  sampling:
    class_path: lightning_fax.sampling.Softmax
    init_args:
      s: 20
  smoothing: 0.0
  offsets: false
  batch_size: 128
