extends: _he_stain

metadata:
  name: H&E stain normalisation by VAE
  description: >-
    A variational autoencoder encodes the colors of the reference, and decodes them onto the tissue classes of
    each image.
  network_data_format:
    outputs:
      pred: {num_channels: 4}

shared:
  network_def:
    _target_: monai_ext.networks.StainVAE
    classifier: {_target_: monai_ext.networks.TissueClassifier, classes: 4}

train:
  patch_size: 64
  learning_rate: 0.003
  loss: {_target_: monai_ext.losses.StainVAELoss, network: "@network_def", kl_weight: 0.002}
  train:
    preprocessing:
      # The latent code keeps only the color variation that it is trained on, so simulate that of other labs.
      +transforms:
        - {_target_: monai_ext.transforms.RandScannerJitterd, keys: image, strength: 1.0}

presets: {}
