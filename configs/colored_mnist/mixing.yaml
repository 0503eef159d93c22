# Colored MNIST. FaX with mixing.
# Published accuracy at a variance of 0.02: 85.2. The colours are our own draw, since the authors' generator is not public.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Grayscale
  strategy: mix
