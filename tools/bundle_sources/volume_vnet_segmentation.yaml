metadata:
  name: Volume segmentation with a V-Net
  task: Segment organs and lesions in CT and MR volumes
  description: A dilated dense V-Net that chooses its spacing, patches and depth from the data.
  references:
    - "Sengupta, D. Deep learning architectures for automated image segmentation. 2019."
    - "Milletari, F. et al. V-Net: fully convolutional neural networks for volumetric medical image segmentation. 2016."
    - "Isensee, F. et al. nnU-Net: a self-configuring method for deep learning-based biomedical image segmentation. 2021."
  data_source: Medical Segmentation Decathlon, Task04 Hippocampus (Vanderbilt University Medical Center), CC BY-SA 4.0
  eval_metrics: {dice_of_anterior: 0.8993, dice_of_posterior: 0.8856}
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_volume_phantoms
      settings: {minutes: 1, class_names: [organ, lesion]}
  network_data_format:
    inputs:
      image:
        type: image
        format: magnitude
        modality: MR
        num_channels: 1
        spatial_shape: ["*", "*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: true
        channel_def: {}
    outputs:
      pred:
        type: image
        format: segmentation
        num_channels: 3
        spatial_shape: ["*", "*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: true
        channel_def: {"0": background, "1": anterior, "2": posterior}

settings:
  series: "The DICOM series to read where there are several: its number, description, modality or UID. Also the scene of an OME-TIFF."
  segments: The named segments to use, as a list or as a dictionary of each class's names, in which * matches any text. By default all.
  ignore_values: Mask values of unlabeled pixels, which count in neither the loss nor the scores.
  output_formats: Formats to write in addition, from dicom_seg, rtstruct and slicer. By default those that match the input or the training masks.
  check_modality: Reject a CT if the training images were not CT, and the reverse.
  class_indices: Write class indices instead of the label values of the training masks.
  binary: Treat every mask value except 0 as one class.
  spacing: The voxel size in mm that the network receives, instead of the planned one.
  patch_voxels: The approximate upper limit of the planned patch, in voxels. By default it depends on the device, minutes and the size of the classes.
  patch_size: The size of a training patch and the minimum size of an inference window, in RAS order.
  window_voxels: The size in voxels to which inference windows are enlarged. With null, and for other networks than ours, they have patch_size.
  crop_to_body: Skip the air around the body, in training and inference.
  locate: Locate the classes at half the resolution, and segment only there. It must also be set for the training.
  mirror_axes: The RAS axes along which a flip keeps every class, for the augmentation and for mirror.
  mirror_pairs: Pairs of class indices that a left-right flip exchanges, for the augmentation and for mirror.
  foreground_prob: The probability that a training patch is centered near a class.
  loss_name: One of dice_ce, dice, jaccard, tversky and weighted_ce.
  tversky_beta: The weight of false negatives in the Tversky loss.
  class_weights: The weights of weighted_ce, the background's first.
  cache_dir: A directory that keeps the preprocessed volumes for further runs.
  overlap: The minimum overlap of neighboring inference windows, as a fraction.
  mirror: Average over the flips along mirror_axes, and over the flip that exchanges mirror_pairs.
  use_filter: Remove small and surplus connected components.
  use_crf: Refine the prediction with the dense CRF.

shared:
  plan:  # that of the shipped weights; a training makes its own
    channels: 1
    channel_files: 1
    input_modality: MR
    classes: [background, anterior, posterior]
    label_values: [1, 2]
    window: null
    companding: null
    has_air: false
    spacing: [[0.98, 1.0, 1.02], [0.98, 1.0, 1.02], [0.98, 1.0, 1.02]]
    largest_volume: 92496
    crop_to_body: false
    locate: false
    patch_size: [32, 48, 32]
    foreground_prob: 0.5
    batch_size: 2
    steps: 3900
    strides: [[2, 2, 2], [2, 2, 2], [2, 2, 2]]
    kernel_sizes: [[3, 3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3]]
    network_channels: [16, 32, 64, 96, 128, 128]
    mirror_axes: []
    mirror_pairs: []
    mirror: false
    rotation: [0.25, 0.25, 0.25]
    overlap: 0.5
    single_pieces: [1, 2]
    min_piece_mm3: [302.0, 316.0]
    try_crf: true
    val_interval: 1
  use_filter: false
  check_modality: true
  use_crf: false
  mirror: "$@plan['mirror']"
  mixed_precision: true
  patch_size: "$@plan['patch_size']"
  window_voxels: {_target_: monai_ext.inferers.choose_window_voxels, network: "@network_def"}
  overlap: "$0.1 if @window_voxels else @plan['overlap']"
  mirror_axes: "$@plan['mirror_axes']"
  mirror_pairs: "$@plan['mirror_pairs']"
  crop_to_body: "$@plan['crop_to_body']"
  locate: "$@plan['locate']"
  coarse_factors: "$@plan['strides'][0] if @locate else None"
  fill: "$-2.0 if @plan['window'] else 0.0"  # beyond a CT lies air, the low end of its window
  network_def:
    _target_: monai_ext.networks.DilatedDenseVNet
    in_channels: "$@plan['channels']"
    out_channels: "$len(@plan['classes'])"
    strides: "$@plan['strides']"
    kernel_sizes: "$@plan['kernel_sizes']"
    channels: "$@plan['network_channels']"
  size_multiple: {_target_: monai_ext.inferers.choose_size_multiple, network: "@network_def"}
  forward:
    _target_: monai_ext.inferers.PaddingInferer
    size_multiple: "@size_multiple"
    forward: {_target_: monai_ext.engines.MixedPrecisionInferer, enabled: "@mixed_precision"}
  inferer:
    _target_: monai_ext.inferers.LocatingVolumeInferer
    window: "@patch_size"
    spacing: "$@plan['spacing']"
    overlap: "@overlap"
    mirror_axes: "$@mirror_axes if @mirror else []"
    mirror_pairs: "$@mirror_pairs if @mirror else []"
    classes_only: "$not @needs_probabilities"
    fill: "@fill"
    trained_voxels: "$@plan['largest_volume']"
    forward: "@forward"
    window_voxels: "@window_voxels"
    crop_to_body: "@crop_to_body"
    coarse_factors: "@coarse_factors"
  extensions: [.nii, .nii.gz, .nrrd, .nhdr, .mha, .mhd, .dcm, .tif, .tiff]
  load_image:
    _target_: monai_ext.transforms.LoadScand
    keys: image
    channels: "$@plan['channels']"
    channel_names: "$@plan.get('channel_names')"
  normalize:
    _target_: monai_ext.transforms.NormalizeScand
    keys: image
    window: "$@plan['window']"
    companding: "$@plan['companding']"
    has_air: "$@plan['has_air']"
    modality: "$@plan.get('input_modality') if @check_modality else None"
  crf: {_target_: monai_ext.transforms.BlockwiseCRFd, keys: pred}
  filter:
    _target_: monai_ext.transforms.FilterPiecesd
    keys: pred
    single: "$@plan['single_pieces']"
    min_mm3: "$@plan['min_piece_mm3']"

labelled:
  series: null
  segments: null
  ignore_values: null
  cases: {extensions: "@extensions", series: "@series"}
  labelled_preprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - "@load_image"
      - {_target_: monai_ext.transforms.LoadScanMaskd, keys: label, plan: "@plan", segments: "@segments", ignore_values: "@ignore_values"}
      - "@normalize"
  surface_tolerance: 2.0

train:
  epochs: "$max(1, @plan['steps'] // @steps_per_epoch)"
  learning_rate: 0.004
  batch_size: "$@plan['batch_size']"
  val_interval: "$@plan['val_interval']"
  modality: auto
  window: null
  class_names: null
  binary: false
  spacing: null
  patch_voxels: null
  foreground_prob: "$@plan['foreground_prob']"
  num_workers: null
  loss_name: dice_ce
  tversky_beta: 0.7
  class_weights: null
  cache_dir: null
  needs_probabilities: false
  cases: {inspect: {_target_: monai_ext.data.inspect_volume_case, _mode_: callable, segments: "@segments", ignore_values: "@ignore_values"}}
  plan:
    _target_: monai_ext.data.plan_volume_training
    cases: "@cases"
    train: "$@split['train']"
    modality: "@modality"
    window: "@window"
    class_names: "@class_names"
    binary: "@binary"
    segments: "@segments"
    ignore_values: "@ignore_values"
    spacing: "@spacing"
    patch_voxels: "@patch_voxels"
    device: "@device"
    minutes: "@minutes"
    earlier: {_target_: monai_ext.bundle.read_earlier_plan, init: "@init", follow_weights: true}
    resumed: {_target_: monai_ext.bundle.read_earlier_plan, init: "$@run_folder.path if @resume and (@run_folder.path / 'configs/metadata.json').is_file() else None"}
    without_data: {_target_: monai_ext.bundle.read_earlier_plan, init: "@bundle_root"}
  loss:
    _target_: monai_ext.losses.segmentation_loss
    name: "@loss_name"
    tversky_beta: "@tversky_beta"
    class_weights: "@class_weights"
  optimizer: {_target_: monai_ext.engines.ConvMuon, params: "$@network.parameters()", lr: "@learning_rate"}
  run_resolved: {plan: "@plan", use_filter: "@use_filter", use_crf: "@use_crf", crop_to_body: "$@train#dataset.is_cropped"}
  run_choices: "${'use_' + step: ['dice_with_' + step, 'dice_plain'] for step in ['filter', 'crf'][: 1 + @plan['try_crf']]}"
  run_metadata:
    network_data_format: {_target_: monai_ext.bundle.describe_segmentation_format, forward: "@forward", patch_size: "@patch_size", plan: "@plan"}
  augmentation:
    _target_: monai.transforms.Compose
    transforms:
      - _target_: monai_ext.transforms.RandVolumePatchd
        keys: [image, label]
        size: "@patch_size"
        spacing: "$[axis[1] for axis in @plan['spacing'] or [[1, 1, 1]] * 3]"
        # A half turn equals two flips.
        rotation: "$@plan['rotation'] if set(@plan['mirror_axes']) <= set(@mirror_axes) else [min(angle, 0.25) for angle in @plan['rotation']]"
        flip_axes: "@mirror_axes"
        foreground_prob: "@foreground_prob"
        fill: "@fill"
        mirror_pairs: "@mirror_pairs"
        coarse_factors: "@coarse_factors"
      - _target_: monai_ext.transforms.RandScanIntensityd
        keys: image
        strength: "$0.25 if @plan['companding'] else 0.15 if @plan['window'] else 0.5"
        swap_prob: 0.0
  train:
    preprocessing: "@augmentation"
    dataset:
      _target_: monai_ext.data.VolumeCacheDataset
      data: "$@split['train']"
      load: "@labelled_preprocessing"
      cache_dir: "$@cache_dir or @run_folder.path / '.cache'"
      transform: "@train#preprocessing"
      spacing: "$@plan['spacing']"
      crop_to_body: "@crop_to_body"
    sampler: {weights: "$@train#dataset.weights"}
    inferer: "@forward"
    trainer:
      loss_function: {_target_: monai_ext.losses.MultiLevelLoss, loss: "@loss"}
  validate:
    postprocessing: null
    scoring: {_target_: monai_ext.metrics.VolumeScoring, classes: "$@plan['classes']", quick: true, regions: "$@plan.get('regions')"}
  +run: ["$@cache_dir or @train#dataset.remove()"]  # a finished run may be published, so it keeps no images

inference:
  series: null
  probabilities: false
  ensemble: []
  needs_probabilities: "$bool(@probabilities or @ensemble or @use_crf)"
  inputs: {extensions: "@extensions", channel_files: "$@plan['channel_files']", series: "@series"}
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_image", "@normalize"]}
  postprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai.transforms.CopyItemsd, keys: pred, names: probabilities, _disabled_: "$not @probabilities"}
      - {_target_: monai.transforms.Compose, transforms: ["@crf"], _disabled_: "$not @use_crf"}
      - {_target_: monai_ext.transforms.MostLikelyClassd, keys: pred, _disabled_: "$not @needs_probabilities"}
      - {_target_: monai.transforms.Compose, transforms: ["@filter"], _disabled_: "$not @use_filter"}
  output_formats: null
  class_indices: false
  volume_table: {_target_: monai_ext.handlers.VolumeTable, output_dir: "@output_dir", plan: "@plan", class_indices: "@class_indices"}
  +handlers: ["@volume_table"]
  +run: ["$@volume_table.recover()"]
  writer:
    _target_: monai_ext.data.SegmentationWriter
    output_dir: "@output_dir"
    probabilities: "@probabilities"
    plan: "@plan"
    formats: "@output_formats"
    class_indices: "@class_indices"
    record: "@volume_table"
  evaluator:
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}

evaluate:
  needs_probabilities: "$@plan['try_crf'] or @use_crf"
  filter: {keys: "$['with_filter', 'final'][: 1 + @use_filter]"}
  labelled_postprocessing:
    _target_: monai.transforms.Compose
    transforms:
      # Unlike CopyItemsd, these functions share the arrays, which no later step modifies.
      - "$lambda item: {**item, 'plain': item['pred']}"
      - _target_: monai.transforms.Compose
        _disabled_: "$not @needs_probabilities"
        transforms:
          - {_target_: monai_ext.transforms.MostLikelyClassd, keys: plain}
          - "@crf"
          - {_target_: monai_ext.transforms.MostLikelyClassd, keys: pred}
          - {_target_: monai.transforms.CopyItemsd, keys: pred, names: with_crf}
      - "$lambda item: {**item, 'with_filter': item['plain'], 'final': item['with_crf' if @use_crf else 'plain']}"
      - "@filter"
  scoring: {_target_: monai_ext.metrics.VolumeScoring, classes: "$@plan['classes']", tolerance: "@surface_tolerance", regions: "$@plan.get('regions')"}
  figures: {_target_: monai_ext.visualize.VolumeFigures, classes: "$@plan['classes']", regions: "$@plan.get('regions')"}

presets:
  paper:
    network_def#strides: [2, 2, 2, 2]
    network_def#kernel_sizes: 5
    network_def#channels: [16, 32, 64, 128, 256]
    network_def#encoder_convs: [1, 2, 3, 3, 3]
    network_def#decoder_convs: [1, 2, 3, 3]
    network_def#dense_layers: []
    network_def#dilations: []
    network_def#deep_supervision: 0
    network_def#concatenate: true
    network_def#prelu: true
    crop_to_body: false
    locate: false
    mirror_pairs: []
    mirror: false
    normalize#companding: null
    run_choices: {}
    loss_name: dice
    learning_rate: 0.001
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate", fused: true}
  lymph_node_ct:
    window: [-160, 240]
    binary: true
    class_names: [lymph_node]
    patch_voxels: 110592
    batch_size: 6
    foreground_prob: 0.7
