# Colored MNIST. Baseline: gray, then colour from half way. The paper also steps at 0.25 and 0.75.
# The paper finds it worse than a linear alpha. The colours are our own draw, since the authors' generator is not public.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Grayscale
  schedule:
    class_path: lightning_fax.schedules.Step
    init_args:
      at: 0.5
