extends: _he_stain

metadata:
  name: H&E stain normalisation by DCGMM
  description: >-
    A small network sorts pixels into tissue classes by optical density, and each class's colors are mapped to
    the reference's.
  network_data_format:
    outputs:
      pred: {num_channels: 4}

shared:
  network_def:
    _target_: monai_ext.networks.DCGMM
    classifier: {_target_: monai_ext.networks.TissueClassifier, classes: 4}
    detail: 1.0

train:
  learning_rate: 0.003
  loss: {_target_: monai_ext.losses.DCGMMLoss, network: "@network_def", entropy_weight: 0.1}

presets:
  paper:
    network_def#classifier:
      _target_: monai_ext.networks.TissueClassifier
      classes: 3
      encoder: [[32, 64], [64, 128], [128]]
      decoder: [[128], [64]]
      pointwise: [32]
      batch_norm: false
      shrink: 1
      ordered: false
    network_def#tissue_only: false
    network_def#space: hsd
    network_def#density: mean
    network_def#detail: 0.0
    loss: {_target_: monai_ext.losses.DCGMMLoss, network: "@network_def", entropy_weight: 0.0}
    learning_rate: 0.001
    patch_size: 576
    batch_size: 1
