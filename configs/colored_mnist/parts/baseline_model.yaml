# The paper's baselines follow Kim et al., who divide the rate by 10 every 40 epochs. Its own runs keep the rate fixed.
class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.KimNet
  lr: 0.01
  milestones: [40, 80]
