extends: _teeth

metadata:
  name: Tooth semantic segmentation
  task: Give every vertex of an intra-oral scan its FDI number
  description: A PointCNN with a discriminator on its labels' layout and optional foveation, for scans of one jaw in any pose.
  network_data_format:
    outputs:
      pred:
        num_channels: 33
        channel_def: {"0": gingiva, "1": first of 16 lower tooth indices, "17": first of 16 upper tooth indices}

settings:
  sigma: The width of the fovea in mm; null disables foveation.
  points: With a fovea, the number of points in one pass.
  floor: With a fovea, the minimum of its sampling kernel.
  weighted_loss: With a fovea, weight the loss by its kernel.
  adversary: Train with the discriminator.

shared:
  spacing: 0.9
  points: 3072
  sigma: null
  floor: 0.15
  adversary: true
  crease_weight: 5.0
  network_def: {_target_: monai_ext.networks.ToothSegmenter, backbone: "@backbone", adversary: "@adversary"}
  inferer:
    _target_: monai_ext.inferers.FoveatedInferer
    points: "@points"
    sigma: "@sigma"
    floor: "@floor"
    jaw: "@jaw"
    side: "@side"

labelled:
  scoring: {_target_: monai_ext.metrics.TeethScoring, headline: miou, scale: "@scale"}

train:
  epochs: 18
  teeth_per_crop: [5, 22]
  border_weight: 2.0
  weighted_loss: false
  crop:
    fovea: {spacing: "@spacing", points: "@points", sigma: "@sigma", floor: "@floor", weighted_loss: "@weighted_loss"}
  loss: {_target_: monai_ext.losses.FoveatedLoss, adversary_weight: 0.02}

inference:
  probabilities: false
  ensemble: []
  postprocessing: {probabilities: "@probabilities"}
  writer: {probabilities: "@probabilities"}
  evaluator:
    ensemble:
      _target_: monai_ext.bundle.load_ensemble
      runs: "@ensemble"
      bundle_root: "@bundle_root"
      device: "@device"
      # The inferer's arguments are set directly, because an older run has no side setting.
      shared_items: "${'scale': @scale, 'inferer#jaw': @jaw, 'inferer#side': @side}"

presets:
  # The thesis scales a jaw to unit variance. That unit is 24.4 mm, the mean over the 133 jaws of 3D-IOSSeg.
  paper:
    spacing: 0.2
    points: 30000
    sigma: 9.8
    floor: 0.0
    weighted_loss: true
    clean: false
    crease_weight: 0.0
    inferer#skip_sure: false
    backbone:
      _target_: monai_ext.networks.PointCNN
      spacing: "@spacing"
      geometry: "@geometry"
      channels: [64, 128, 256, 256, 256, 256]
      blocks: [0, 0, 0, 0, 1, 1]
      out_channels: 256
      rows: null
    teeth_per_crop: [16, 16]
    augment: false
    batch_size: 4  # with one fovea per step, the labels vary so much between steps that the loss stays at the prior
    queries: 30000
    border_weight: 1.0
    pose_views: 2
    epochs: 1000
    learning_rate: 0.005
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate"}
