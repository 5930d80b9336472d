extends: _needle_us

metadata:
  name: Needle localisation with an orthogonal-view CNN
  description: Classifies each voxel of a 3D ultrasound volume from three planes through it, then fits the needle's axis.
  network_data_format:
    inputs:
      image:
        spatial_shape: [21, 21]
        channel_def: {"0": plane across the first axis, "1": plane across the second, "2": plane across the third}
    outputs:
      pred: {type: probabilities, format: classification, spatial_shape: []}

settings:
  search_step: The stride of the first pass. Above 1 it is faster, and can miss a thin needle.
  needle_margin: Samples at a needle lie up to this many mm outside it.

shared:
  search_step: 1
  network_def: {_target_: monai_ext.networks.TriplanarCNN, shared: true}
  dense: {_target_: monai_ext.inferers.TriplanarInferer, fill: "@outside"}
  inferer:
    search: {_target_: monai_ext.inferers.TriplanarInferer, step: "@search_step", threshold: 0.3, fill: "@outside"}

train:
  epochs: 20
  false_positive_share: 0.3
  needle_margin: 1.5
  aligned_share: 0.5
  rotated_share: 0.15
  harvest_inferer: {_target_: monai_ext.inferers.TriplanarInferer, step: 2, threshold: 0.1, fill: "@outside"}
  loss: {_target_: monai_ext.losses.SoftLabelLoss}
  train:
    preprocessing:
      _target_: monai_ext.transforms.RandNeedlePlanes
      size: "$@network_def.size"
      anatomy: "@simulate_anatomy"
      spacing: "@spacing"
      has_beam: "$@beam_axis is not None"
      margin: "@needle_margin"
      aligned_share: "@aligned_share"
      rotated_share: "@rotated_share"
    +handlers:
      - _target_: monai_ext.handlers.HardExampleMining
        sampler: "@train#sampler"
        difficulty: {_target_: monai_ext.losses.false_positive_margin, _mode_: callable}
        share: "@false_positive_share"
        hardest: 0.1

presets:
  paper:
    network_def#filters: [32, 48, 64, 96]
    network_def#pooling: [[1, 1], [1, 1], [1, 1], [7, 6]]
    network_def#dense: [128, 64]
    network_def#dropout: 0.5
    network_def#normalized: false
    spacing: 0.2
    axis: straight
    candidates: 0
    check_echo: false
    diameters: null
    simulated_share: 0.0
    max_needles: 1
    warped_backgrounds: 0
    simulate_anatomy: false
    false_positive_share: 0.0
    harvested_fraction: 0.3
    harvest_schedule: [0.75]
    harvest_margin: 0
    update_learning_rate: 0.00001
    search_step: 3
    search_bias: 0.0
    needle_margin: 0.0
    aligned_share: 0.0
    rotated_share: 0.0
    batch_size: 2
    learning_rate: 0.0001
    optimizer: {_target_: torch.optim.RMSprop, params: "$@network.parameters()", lr: "@learning_rate"}
