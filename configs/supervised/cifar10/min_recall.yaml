# SelMix with its authors' settings. Run first_stage.yaml before it.
# The authors give no figure for it beside their code. MiSLAS's own second stage has a published accuracy of 82.5.
# Unlike in the authors' code, anchors and partners share one batch's statistics, the gain takes the mean of beta,
# and the best round on validation data is kept.
# For another of the paper's objectives, add `--selmix.objective NAME`.
seed_everything: 0
model: ../parts/fine_tuning_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
selmix:
  objective:
    class_path: lightning_fax.objectives.MinRecall
    init_args:
      sharpness: 50
  init_from: runs/supervised/cifar10/first_stage.ckpt
  lr: 3.0e-4
  freeze_backbone: false
  sampling:
    class_path: lightning_fax.sampling.Softmax
  smoothing: 0.0
  offsets: false
  batch_size: 128
