extends: _outlines_2d

metadata:
  name: Salient-object segmentation
  task: Outline the object that stands out in a photograph
  description: An encoder-decoder with a dilated spatial pyramid and an optional active contour.
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_scene_phantoms
      settings: {minutes: 0.75, backbone: null, image_size: 96, learning_rate: 0.004}
  network_data_format:
    inputs:
      image:
        type: image
        format: magnitude
        modality: photograph
        num_channels: 3
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": red, "1": green, "2": blue}
    outputs:
      pred:
        type: image
        format: segmentation
        num_channels: 2
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": background, "1": object}

settings:
  object_value: The value of the object in a prediction, such as 255 to show it in white.
  image_size: The side of the square that the network receives, in pixels.

shared:
  backbone: convnext_atto.d2_in1k
  image_size: 224
  mirror: true
  contour: {max_side: 512}
  network_def:
    _target_: monai_ext.networks.DilatedDenseUNet
    spatial_dims: 2
    in_channels: 3
    out_channels: 2
    channels: [32, 64, 96, 128]
    backbone: "@backbone"
  inferer: {_target_: monai_ext.inferers.SlicewiseInferer, side: "@image_size", mirror: "@mirror", mirror_axes: [1], forward: "@forward"}
  load_image: {_target_: monai_ext.transforms.LoadPhotod, keys: image}
  normalize:
    _target_: monai.transforms.NormalizeIntensityd
    keys: image
    subtrahend: [0.485, 0.456, 0.406]  # ImageNet's
    divisor: [0.229, 0.224, 0.225]
    channel_wise: true

labelled:
  load_label: {_target_: monai_ext.transforms.LoadScanMaskd, keys: label}
  scoring: {_target_: monai_ext.metrics.SaliencyScoring, use_contour: "@use_contour"}

train:
  epochs: 10
  learning_rate: 0.001
  patch_size: "@image_size"
  cases: {inspect: {_target_: monai_ext.transforms.photos.check_photo_case, _mode_: callable}}
  run_resolved: {use_contour: "@use_contour"}
  run_choices: {use_contour: [f1_with_contour, f1_without_contour]}
  augmentation:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai.transforms.RandFlipd, keys: [image, label], prob: 0.5, spatial_axis: 1}
      - _target_: monai_ext.transforms.RandWarpedPatchd
        keys: [image, label]
        size: "@patch_size"
        rotation: 0.25
        zoom: 0.25
        flip: false
        lesion_prob: 0.0
      - {_target_: monai_ext.transforms.RandScanIntensityd, keys: image, strength: 0.4, swap_prob: 0.1}
  train:
    preprocessing: "@augmentation"
    dataset:
      _target_: monai_ext.data.SliceDataset
      data: "$@split['train']"
      load: "@labelled_preprocessing"
      transform: "@train#preprocessing"
      side: "@image_size"
  validate:
    postprocessing: null

inference:
  object_value: 1
  writer: {plan: {classes: [background, object], label_values: ["@object_value"]}, formats: []}

evaluate:
  labelled_postprocessing:
    _target_: monai.transforms.Compose
    transforms: [{_target_: monai.transforms.CopyItemsd, keys: pred, names: plain}, "@contour"]
  figures: {_target_: monai_ext.visualize.SaliencyFigures, use_contour: "@use_contour"}

presets:
  paper: &paper
    backbone: null
    image_size: 256
    mirror: false
    network_def#channels: [64, 128, 256, 512, 1024]
    network_def#dense_layers: [4, 4, 4, 4, 4]
    network_def#bottleneck_factor: 4
    network_def#convs_per_level: 2
    network_def#stem_stride: 1
    network_def#separable: true
    loss: {_target_: monai.losses.DiceLoss, include_background: false, to_onehot_y: true, softmax: true}
    optimizer: "@adamw"
    batch_size: 4
    steps_per_epoch: 50
    augmentation:
      _target_: monai.transforms.OneOf
      transforms:
        # Unchanged, but a MetaTensor like the other variants, with which it is collated.
        - {_target_: monai.transforms.EnsureTyped, keys: &both [image, label], track_meta: true}
        - {_target_: monai.transforms.Flipd, keys: *both, spatial_axis: 0}
        - {_target_: monai.transforms.Flipd, keys: *both, spatial_axis: 1}
        - {_target_: monai.transforms.Rotate90d, keys: *both, k: 1}
        - {_target_: monai.transforms.Rotate90d, keys: *both, k: 2}
        - {_target_: monai.transforms.Rotate90d, keys: *both, k: 3}
        - &zoom {_target_: monai.transforms.Zoomd, keys: *both, zoom: 1.3, mode: [bilinear, nearest-exact]}
        - {<<: *zoom, zoom: 1.7}
        - {<<: *zoom, zoom: 1.9}
  plain:
    <<: *paper
    network_def#dense_layers: [0, 0, 0, 0, 0]
    network_def#dilations: []
    run_choices: {}  # the paper's baseline has no contour
