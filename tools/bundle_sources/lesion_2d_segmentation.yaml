extends: _outlines_2d

metadata:
  name: Lesion segmentation in 2D
  task: Outline lesions in 2D images, and in volumes slice by slice
  description: A dilated dense UNet with an optional active contour, for MR, CT and other images of lesions.
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_lesion_phantoms
      settings: {minutes: 1}
  network_data_format:
    inputs:
      image:
        type: image
        format: magnitude
        modality: MR or CT
        num_channels: 1
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {}
    outputs:
      pred:
        type: image
        format: segmentation
        num_channels: 2
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": background, "1": lesion}

settings:
  series: "The DICOM series to read where there are several: its number, description, modality or UID. Also the scene of an OME-TIFF."
  segments: The named segments to use, as a list or as a dictionary of each class's names, in which * matches any text. By default all.
  ignore_values: Mask values of unlabeled pixels, which count in neither the loss nor the scores.
  output_formats: Formats to write in addition, from dicom_seg, rtstruct and slicer. By default those that match the input or the training masks.
  check_modality: Reject a CT if the training images were not CT, and the reverse.
  class_indices: Write class indices instead of the label values of the training masks.
  context: In volumes, the network also receives a slice's two neighbors.
  hard_example_share: The fraction of the samples drawn from the slices with the highest error.
  use_filter: Remove the connected components whose peak probability is below min_peak.
  min_peak: The probability that a component must reach to pass the filter.

shared:
  plan: {_target_: monai_ext.data.plan_lesion_training, cases: [], train: []}
  backbone: null
  use_filter: false
  check_modality: true
  min_peak: 0.98
  before_contour:
    - {_target_: monai_ext.transforms.DropUnsureLesionsd, keys: pred, min_peak: "@min_peak", _disabled_: "$not @use_filter"}
  network_def:
    _target_: monai_ext.networks.DilatedDenseUNet
    spatial_dims: 2
    in_channels: "$@plan['channels'] * @plan['slices']"
    out_channels: "$len(@plan['classes'])"
    stem_stride: "$@plan['stem_stride']"
    subpixel: "$@plan['subpixel']"
    backbone: "@backbone"
  mirror: "$@plan['stem_stride'] > 1"  # only where the network is cheap
  inferer:
    _target_: monai_ext.inferers.SlicewiseInferer
    zoom: "$@plan['zoom']"
    spacing: "$@plan['spacing']"
    mirror: "@mirror"
    forward: "@forward"
    context: "$@plan['slices'] > 1"
  load_image:
    _target_: monai_ext.transforms.LoadScand
    keys: image
    channels: "$@plan['channels']"
    channel_names: "$@plan.get('channel_names')"
  normalize: {_target_: monai_ext.transforms.NormalizeScand, keys: image, window: "$@plan['window']", modality: "$@plan.get('input_modality') if @check_modality else None"}

labelled:
  series: null
  cases: {series: "@series"}
  segments: null
  ignore_values: null
  load_label: {_target_: monai_ext.transforms.LoadScanMaskd, keys: label, plan: "@plan", segments: "@segments", ignore_values: "@ignore_values"}
  surface_tolerance: 2.0

train:
  epochs: 40
  learning_rate: 0.004
  patch_size: "$@plan['patch_size']"
  modality: auto
  window: null
  class_names: null
  context: true
  hard_example_share: 0.2
  cases: {inspect: {_target_: monai_ext.data.inspect_lesion_case, _mode_: callable, segments: "@segments", ignore_values: "@ignore_values"}}
  plan:
    _target_: monai_ext.data.plan_lesion_training
    cases: "@cases"
    train: "$@split['train']"
    modality: "@modality"
    window: "@window"
    class_names: "@class_names"
    context: "@context"
    segments: "@segments"
    ignore_values: "@ignore_values"
  run_resolved: {plan: "@plan", use_contour: "@use_contour", use_filter: "@use_filter"}
  run_choices:
    use_contour: [dice_with_contour, dice_without_contour]
    use_filter: [all_dice_with_filter, all_dice_without_filter]
  run_metadata:
    network_data_format: {plan: "@plan"}
  augmentation:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai_ext.transforms.RandWarpedPatchd, keys: [image, label], size: "@patch_size"}
      - _target_: monai_ext.transforms.RandScanIntensityd
        keys: image
        strength: "$0.15 if @plan['window'] else 1.0"
        slices: "$@plan['slices']"
  train:
    preprocessing: "@augmentation"
    dataset:
      _target_: monai_ext.data.SliceDataset
      data: "$@split['train']"
      load: "@labelled_preprocessing"
      transform: "@train#preprocessing"
      zoom: "$@plan['zoom']"
      spacing: "$@plan['spacing']"
      context: "$@plan['slices'] > 1"
    sampler: {weights: "$@train#dataset.weights"}
    +handlers:
      - _target_: monai_ext.handlers.HardExampleMining
        sampler: "@train#sampler"
        difficulty: {_target_: monai_ext.losses.dice_error, _mode_: callable}
        share: "@hard_example_share"
  validate:
    postprocessing: {_target_: monai_ext.transforms.MostLikelyClassd, keys: pred}
    scoring: {_target_: monai_ext.metrics.LesionScoring, classes: "$@plan['classes']", quick: true, regions: "$@plan.get('regions')"}

inference:
  series: null
  output_formats: null
  class_indices: false
  volume_table: {_target_: monai_ext.handlers.VolumeTable, output_dir: "@output_dir", plan: "@plan", class_indices: "@class_indices"}
  +handlers: ["@volume_table"]
  +run: ["$@volume_table.recover()"]
  writer: {plan: "@plan", formats: "@output_formats", class_indices: "@class_indices", record: "@volume_table"}
  inputs: {channel_files: "$@plan['channel_files']", series: "@series"}

evaluate:
  labelled_postprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai.transforms.CopyItemsd, keys: pred, times: 2, names: [without_filter, with_filter]}
      - {_target_: monai_ext.transforms.DropUnsureLesionsd, keys: with_filter, min_peak: "@min_peak"}
      - {_target_: monai_ext.transforms.MostLikelyClassd, keys: [without_filter, with_filter]}
      - {_target_: monai.transforms.Compose, transforms: "@before_contour"}
      - {_target_: monai.transforms.CopyItemsd, keys: pred, names: plain}
      - "@contour"
      - {_target_: monai_ext.transforms.MostLikelyClassd, keys: [pred, plain]}
  scoring:
    _target_: monai_ext.metrics.LesionScoring
    classes: "$@plan['classes']"
    use_contour: "@use_contour"
    tolerance: "@surface_tolerance"
    regions: "$@plan.get('regions')"
  figures: {_target_: monai_ext.visualize.LesionFigures, use_contour: "@use_contour"}

presets:
  paper: &paper
    network_def#channels: [64, 128, 256, 512, 1024]
    network_def#dense_layers: [4, 4, 4, 4, 4]
    network_def#growth_rate: 20
    network_def#bottleneck_factor: 4
    network_def#dilations: [2, 4, 8, 16]
    network_def#convs_per_level: 2
    network_def#stem_stride: 1
    network_def#subpixel: false
    network_def#norm_first: true
    loss: {_target_: monai.losses.DiceLoss, include_background: false, to_onehot_y: true, softmax: true, batch: true}
    optimizer: "@adamw"
    learning_rate: 0.001
    batch_size: 4
    mirror: false
    context: false
    steps_per_epoch: 50
    hard_example_share: 0.0
    run_choices: {use_contour: [dice_with_contour, dice_without_contour]}  # the paper has no component filter
  dense_unet: &dense_unet
    <<: *paper
    network_def#dilations: []
    network_def#learned_upsampling: false
    run_choices: {}
  unet:
    <<: *dense_unet
    network_def#dense_layers: [0, 0, 0, 0, 0]
