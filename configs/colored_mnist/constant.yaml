# Colored MNIST. Baseline: a constant alpha. The paper also has 0.25 and 0.75.
# The paper gives its accuracy only as a curve. The colours are our own draw, since the authors' generator is not public.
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
