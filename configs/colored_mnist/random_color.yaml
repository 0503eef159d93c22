# Colored MNIST. FaX with a redrawn colour as the focus. This is not in the paper.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.RandomColor
