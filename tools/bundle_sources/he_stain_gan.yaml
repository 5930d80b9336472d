extends: _he_stain

metadata:
  name: H&E stain normalisation by InfoGAN
  description: >-
    A generator sorts pixels into tissue classes by lightness, and paints them with the color system read from
    the reference.

shared:
  network_def:
    _target_: monai_ext.networks.StainGAN
    classifier: {_target_: monai_ext.networks.TissueClassifier, classes: 3}

train:
  patch_size: 64
  learning_rate: 0.002
  optimizer: {betas: [0.5, 0.999]}
  loss: {_target_: monai_ext.losses.StainGANLoss, network: "@network_def", adversarial_weight: 0.1}

presets:
  paper:
    network_def#classifier:
      _target_: monai_ext.networks.TissueClassifier
      classes: 3
      encoder: [[16, 32], [64], [128, 256]]
      decoder: [[128], [32]]
      shrink: 1
      ordered: false
    network_def#tissue_only: false
    network_def#critic: [[32, 32], [32], [16], [16], [8]]
    network_def#conv_auxiliary: true
    network_def#keep_residual: false
    loss:
      _target_: monai_ext.losses.StainGANLoss
      network: "@network_def"
      adversarial_weight: 1.0
      reconstruction_weight: 100.0
    learning_rate: 0.0001
    patch_size: 299
    batch_size: 2
