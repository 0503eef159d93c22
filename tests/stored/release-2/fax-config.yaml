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
  default_root_dir: fax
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
fax:
  schedule:
    class_path: lightning_fax.schedules.Step
    init_args:
      at: 0.5
      value: 1.0
  duration: null
  interval: epoch
  hold_back: false
  objective: accuracy
  focus:
    class_path: lightning_fax.focus.Compose
    init_args:
      focuses:
      - class_path: lightning_fax.focus.ColorJitter
        init_args:
          brightness: 0.4
          contrast: 0.4
          saturation: 0.4
          hue: 0.5
          mean: null
          std: null
      - class_path: lightning_fax.focus.Swapped
        init_args:
          focus:
            class_path: lightning_fax.focus.Hide
            init_args:
              columns: null
              region:
              - 0
              - 0
              - 2
              - 2
              token_ids: null
              fill: 0.0
              key: null
              pad_id: 0
              mean: null
              std: null
  focused: null
  strategy: mirror
  input_key: 0
  target_key: 1
  drop_keys: []
  mirror_scale: 2.0
  head: null
selmix: false
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
