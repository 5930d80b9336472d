extends: _teeth

metadata:
  name: Tooth instance segmentation
  task: Find, outline and number the teeth in an intra-oral scan
  description: Mask-MCNet with a search for FDI numbers, for meshes and point clouds of one jaw in any pose.
  +references:
    - "Hermosilla, P. et al. Monte Carlo convolution for learning on non-uniformly sampled point clouds. 2018."
  network_data_format:
    outputs:
      pred:
        num_channels: 36
        channel_def: {"0": tooth, "1": center x, "2": center y, "3": center z, "4": first of 16 lower tooth indices, "20": first of 16 upper tooth indices}

settings:
  grid_step: The spacing of the detector's grid, in mm.
  coupling: "How point features reach the grid: monte_carlo or max_pool."
  point_hints: Predict per-point hints for the detection and the numbering.

shared:
  spacing: 0.8
  point_hints: true
  grid_step: 2.5
  coupling: monte_carlo
  network_def:
    _target_: monai_ext.networks.MaskMCNet
    backbone: "@backbone"
    point_hints: "@point_hints"
    proposer: {grid_step: "@grid_step", coupling: "@coupling"}
  inferer: {_target_: monai_ext.inferers.MaskMCNetInferer, jaw: "@jaw", side: "@side"}

labelled:
  scoring: {_target_: monai_ext.metrics.TeethScoring, headline: tooth_iou, scale: "@scale"}

train:
  epochs: 20
  queries: 2200
  teeth_per_crop: [3, 16]
  loss: {_target_: monai_ext.losses.MaskMCNetLoss}
  pretrain: "$lambda: @network_def.priors.fit(@split['train'])"

presets:
  # The thesis scales a jaw to unit variance. That unit is 24.4 mm, the mean over the 133 jaws of 3D-IOSSeg.
  paper:
    spacing: 0.2
    grid_step: 0.73
    point_hints: false
    clean: false
    crease_weight: 0.0
    backbone:
      _target_: monai_ext.networks.PointCNN
      spacing: "@spacing"
      geometry: "@geometry"
      channels: [64, 128, 256, 256, 256]
      blocks: [0, 0, 0, 1, 1]
      out_channels: 256
      rows: null
      batch_norm: false
    network_def#grid_level: 2
    network_def#mask_convolutions: 3
    network_def#anchors: 16
    network_def#positive_iou: 0.4
    network_def#negative_iou: 0.2
    network_def#proposer:
      grid_step: "@grid_step"
      coupling: "@coupling"
      channels: 256
      radius: 3.0
      neighbours: null
      grid_layers: 1
      anchor_sizes: [[7.3, 7.3, 4.9], [3.7, 3.7, 4.9]]
      samples: 5
      hidden: 256
    inferer#min_iou: [0.15, 0.4]
    inferer#patches: 5
    inferer#anchor_stride: 2
    inferer#max_anchors: 512
    inferer#mirror: false
    inferer#skip_sure: false
    teeth_per_crop: [2, 4]
    augment: false
    batch_size: 1
    queries: 8000
    border_weight: 1.0
    pose_views: 4
    epochs: 1000
    learning_rate: 0.001
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate"}
    loss: {_target_: monai_ext.losses.MaskMCNetLoss, weights: [1, 1, 1], balance_masks: true}
