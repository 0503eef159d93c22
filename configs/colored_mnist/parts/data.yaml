# The paper has the variances 0.02, 0.025, ... 0.05. Choose one with `--data.variance`.
class_path: lightning_fax.recipes.ColoredMNIST
init_args:
  variance: 0.02
  test_coloring: ten_means
  batch_size: 128
