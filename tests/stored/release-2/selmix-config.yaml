# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: false
  callbacks: null
  fast_dev_run: false
  max_epochs: 1
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: 2
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: null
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
  class_path: lightning_fax.recipes.Classifier
  init_args:
    network:
      class_path: lightning_fax.recipes.SmallConvNet
      init_args:
        channels: 3
        num_classes: 10
        width: 16
        stride: 1
    optimizer: sgd
    lr: 0.01
    momentum: 0.9
    weight_decay: 0.0005
    milestones: []
    warmup_epochs: 0
data:
  class_path: lightning_fax.recipes.ColoredDigits
  init_args:
    variance: 0.02
    batch_size: 64
    seed: 0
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
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
          - 0.1
      subject_to:
      - class_path: lightning_fax.objectives.RecallAtLeast
        init_args:
          floor: 0.01
          classes: 0
          confidence: null
          groups: null
      - class_path: lightning_fax.objectives.AtMost
        init_args:
          objective:
            class_path: lightning_fax.objectives.Specificity
            init_args:
              classes: null
          ceiling: 1.0
          groups: null
  head: null
  init_from: null
  lr: null
  freeze_backbone: true
  backbone_lr_scale: 0.1
  restore_best: true
  best_path: null
  sampling:
    class_path: lightning_fax.sampling.Softmax
    init_args:
      s: 10.0
      averaging: 0.0
  beta_min: 0.6
  smoothing: 0.5
  pseudo_label_every: 5
  forward: null
  check_model: true
  verbose: true
  offsets: true
  unlabeled: null
  labels: null
  batch_size: null
  steps_per_epoch: 2
  input_key: 0
  target_key: 1
  class_names: null
  group_key: null
  groups: null
  group_names: null
  drop_keys: []
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
