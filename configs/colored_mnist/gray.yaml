# Colored MNIST. Baseline: gray images only. The paper tests this one on gray images, as `evaluate_focus` does.
# Published accuracy at a variance of 0.02: 82.0. The colours are our own draw, since the authors' generator is not public.
seed_everything: 0
model: parts/baseline_model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Grayscale
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
