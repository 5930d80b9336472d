extends: _needle_us

metadata:
  name: Needle localisation with a 2.5D FCN
  description: Segments a 3D ultrasound volume slice by slice in several directions, then fits the needle's axis.
  network_data_format:
    inputs:
      image:
        spatial_shape: ["*", "*"]
        num_channels: 9
        channel_def: {"0": slice -4, "1": slice -3, "2": slice -2, "3": slice -1, "4": slice 0, "5": slice 1, "6": slice 2, "7": slice 3, "8": slice 4}
    outputs:
      pred: {type: image, format: segmentation, spatial_shape: ["*", "*"]}

settings:
  slices: The number of parallel slices that the network receives. It is fixed by training.
  slice_gap: The distance between those slices, in mm. It is fixed by training.
  slice_size: The side of a training slice, in pixels.
  slices_per_site: Training samples around one patch center.
  context: The margin in pixels that inference keeps around a region of interest.
  dice_weight: The weight of the loss's Dice term.

shared:
  slices: 9
  slice_gap: 0.5
  gap_voxels: "$max(1, round(@slice_gap / @spacing))"
  context: 12
  network_def: {_target_: monai_ext.networks.MultiSliceFCN, in_channels: "@slices"}
  dense:
    _target_: monai_ext.inferers.MultiSliceInferer
    slices: "@slices"
    gap: "@gap_voxels"
    axes: "$[0, 1, 2] if @beam_axis is None else [1, 2]"
    fill: "@outside"
    context: "@context"

train:
  epochs: 60
  batch_size: 2
  run_metadata:
    network_data_format:
      inputs:
        image: {num_channels: "@slices", channel_def: "${str(index): 'slice %d' % (index - @slices // 2) for index in range(@slices)}"}
  slice_size: 32
  slices_per_site: 32
  aligned_share: 0.5
  rotated_share: 0.15
  dice_weight: 0.04
  false_positive_share: 0.3
  loss: {_target_: monai_ext.losses.SoftLabelLoss, dice_weight: "@dice_weight"}
  train:
    preprocessing:
      _target_: monai_ext.transforms.RandNeedleSlices
      count: "@slices_per_site"
      anatomy: "@simulate_anatomy"
      size: "@slice_size"
      slices: "@slices"
      gap: "@gap_voxels"
      spacing: "@spacing"
      has_beam: "$@beam_axis is not None"
      aligned_share: "@aligned_share"
      rotated_share: "@rotated_share"
    +handlers:
      - _target_: monai_ext.handlers.HardExampleMining
        sampler: "@train#sampler"
        difficulty: {_target_: monai_ext.handlers.false_positive_peak, _mode_: callable}
        share: "@false_positive_share"
        hardest: 0.1

presets:
  gabor:
    network_def: {_target_: monai_ext.networks.GaborClassifier, in_channels: "@slices"}
    dense#axes: [1]
    epochs: 4
    batch_size: 8
    slices_per_site: 4
    aligned_share: 0.0
    candidates: 0
    max_needles: 1
    search_bias: 0.0
    harvest_schedule: [0.5]
    learning_rate: 0.05
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate"}
  paper:
    network_def#channels: [64, 128, 256, 512, 512]
    network_def#convolutions: [2, 2, 4, 4, 4]
    network_def#dense: [4096, 4096]
    network_def#decoder: [512, 256]
    network_def#pooled: true
    network_def#dropout: 0.15
    network_def#normalized: false
    network_def#first_stride: 1
    slices: 3
    slice_gap: 2.0
    false_positive_share: 0.0
    harvested_fraction: 0.0
    simulate_anatomy: false
    search_bias: 0.0
    max_needles: 1
    warped_backgrounds: 0
    spacing: 0.2
    context: 48
    axis: straight
    candidates: 0
    check_echo: false
    diameters: null
    simulated_share: 0.0
    slice_size: 96
    slices_per_site: 1
    batch_size: 1
    aligned_share: 0.0
    rotated_share: 1.0
    dice_weight: 0.0
    learning_rate: 0.0001
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate", fused: true}
