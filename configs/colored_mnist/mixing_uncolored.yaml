# Colored MNIST. FaX with mixing, where the focus is the white digit before it was coloured.
# Published accuracy at a variance of 0.02: 85.2. The paper says only "grayscale", so this reading of it is our guess.
seed_everything: 0
model: parts/model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
fax:
  focus: lightning_fax.recipes.uncolored
  strategy: mix
