# SelMix with its authors' settings. Run first_stage.yaml before it.
# Published: min recall rises from 69.3 to 79.7, and with `--selmix.objective mean_recall` that rises from 80.1 to 85.3.
# For the balanced pool (83.3 to 88.4), give both stages `--data.unlabeled_imbalance 1`, and for the reversed one
# (63.1 to 72.7), `--data.unlabeled_imbalance 0.01`.
# Unlike in the authors' code, anchors and partners share one batch's statistics, the gain takes the mean of beta,
# and the best round on validation data is kept.
# For another of the paper's objectives, add `--selmix.objective NAME`.
seed_everything: 0
model: ../parts/wrn28_2_10.yaml
data: ../parts/cifar10.yaml
trainer: ../parts/trainer.yaml
selmix:
  objective:
    class_path: lightning_fax.objectives.MinRecall
    init_args:
      sharpness: 50
  init_from: runs/semi_supervised/cifar10/first_stage.ckpt
  unlabeled: unlabeled
  lr: 3.0e-4
  freeze_backbone: false
  sampling:
    class_path: lightning_fax.sampling.Softmax
  smoothing: 0.0
  offsets: false
  batch_size: 128
