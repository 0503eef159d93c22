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
  default_root_dir: fax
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
fax:
  schedule:
    class_path: lightning_fax.schedules.Linear
    init_args:
      start: 0.0
      end: 0.9
  duration: 0.8
  interval: step
  hold_back: false
  objective: accuracy
  focus:
    class_path: lightning_fax.focus.Compose
    init_args:
      focuses:
      - class_path: lightning_fax.focus.Swapped
        init_args:
          focus:
            class_path: lightning_fax.focus.Hide
            init_args:
              columns:
              - 5
              region: null
              token_ids: null
              fill: 0.0
              key: null
              pad_id: 0
              mean: null
              std: null
              border: null
              positions: null
      - class_path: lightning_fax.focus.Hide
        init_args:
          columns:
          - 4
          region: null
          token_ids: null
          fill: 0.5
          key: null
          pad_id: 0
          mean: null
          std: null
          border: null
          positions: null
  focused: null
  strategy: mix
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
