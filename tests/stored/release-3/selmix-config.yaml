# lightning.pytorch==2.6.6
seed_everything: 3
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: false
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: selmix
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: tests.support.Net
  init_args:
    classes: 3
    bias: true
    lr: 0.05
data:
  class_path: tests.support.Data
  init_args:
    train: null
    val: null
    batch_size: 16
fax: false
selmix:
  objective:
    class_path: lightning_fax.objectives.Constrained
    init_args:
      maximize:
        class_path: lightning_fax.objectives.AtPrior
        init_args:
          objective: accuracy
          prior:
          - 0.5
          - 0.3
          - 0.2
      subject_to:
      - class_path: lightning_fax.objectives.RecallAtLeast
        init_args:
          floor: 0.6
          classes: c
          confidence: 0.9
          groups: null
  head: null
  init_from: null
  lr: 0.03
  freeze_backbone: true
  backbone_lr_scale: 0.1
  restore_best: true
  best_path: null
  sampling:
    class_path: lightning_fax.sampling.Softmax
    init_args:
      s: 5.0
      averaging: 0.0
  beta_min: 0.7
  smoothing: 0.5
  pseudo_label_every: 5
  forward: null
  check_model: true
  verbose: false
  offsets: true
  unlabeled: null
  labels: null
  batch_size: null
  steps_per_epoch: 4
  input_key: 0
  target_key: 1
  class_names:
  - a
  - b
  - c
  group_key: null
  groups: null
  group_names: null
  overlapping_groups: false
  keep_together: null
  drop_keys: []
  multilabel: null
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
