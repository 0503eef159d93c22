# Colored MNIST. Baseline: a constant alpha. The paper also has 0.25 and 0.75.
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
      value: 0.5
