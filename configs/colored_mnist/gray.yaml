# Colored MNIST. Baseline: gray images only. The paper tests this one on gray images, as `evaluate_focus` does.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Grayscale
  schedule:
    class_path: lightning_fax.schedules.Constant
    init_args:
      value: 0.0
