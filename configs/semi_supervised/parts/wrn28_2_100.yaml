# SelMix's authors fine-tune with no momentum and with frozen BatchNorm layers. SelMix sets the rate.
class_path: lightning_fax.recipes.Classifier
init_args:
  network:
    class_path: lightning_fax.recipes.WideResNet
    init_args:
      num_classes: 100
  momentum: 0.0
  freeze_norms: true
