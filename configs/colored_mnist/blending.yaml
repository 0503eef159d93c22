# Colored MNIST. FaX with blending.
# Published accuracy at a variance of 0.02: 86.4. The colours are our own draw, since the authors' generator is not public.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus:
    class_path: lightning_fax.focus.Grayscale
  strategy: blend
