# Colored MNIST. Baseline: plain training.
# Published accuracy at a variance of 0.02: 40.4. The colours are our own draw, since the authors' generator is not public.
seed_everything: 0
model: parts/baseline_model.yaml
data: parts/data.yaml
trainer: parts/trainer.yaml
