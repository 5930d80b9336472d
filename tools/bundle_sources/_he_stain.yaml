# What the two learned stain normalizers share.

metadata:
  task: Give H&E images and slides the colors of a reference
  references:
    - "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis. Doctoral thesis, section 3.2."
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_stain_phantoms
      settings: {minutes: 0.3}
  network_data_format:
    inputs:
      image:
        type: image
        format: magnitude
        modality: histopathology
        num_channels: 1
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": "the centered gray channel, which the inferer takes from RGB"}
    outputs:
      pred:
        type: probabilities
        format: segmentation
        num_channels: 3
        spatial_shape: ["*", "*"]
        dtype: float32
        value_range: [0, 1]
        is_patch_data: false
        channel_def: {}

settings:
  reference: An image or saved statistics whose colors are the target.
  patch_size: The side of a training patch, in pixels.
  cache_rate: The fraction of the training images that is kept in memory.
  nucleus_radii: The radii of nuclei in pixels, for the color-constancy scores.
  quality: The JPEG quality of a written slide; null is lossless.

shared:
  reference: null
  inferer: {_target_: monai_ext.inferers.StainInferer, reference: "@reference"}
  load_image: {_target_: monai_ext.transforms.LoadRGBd, keys: image}

labelled:
  cases: {labels: null}
  labelled_preprocessing: "@load_image"
  labelled_postprocessing: null
  nucleus_radii: [4, 6, 9, 13]
  scoring: {_target_: monai_ext.metrics.StainScoring, radii: "@nucleus_radii"}

train:
  epochs: 15
  batch_size: 8
  patch_size: 80
  cache_rate: 1.0
  val_interval: 5
  select: false # a few validation images cannot rank weights by a standard deviation
  # All cases, not the training ones, so that every fold of a cross-validation has the same reference.
  template_images: "$@reference or [case['image'] for case in @cases]"
  inferer: {reference: null} # validation takes the reference from the weights, as the finished run will
  cases: {inspect: {_target_: monai_ext.transforms.stain.load.check_rgb_case, _mode_: callable}}
  optimizer: {weight_decay: 0.0}
  run_metadata:
    network_data_format:
      outputs:
        pred: {num_channels: "$@network_def.classifier.classes"}
  train:
    preprocessing:
      _target_: monai.transforms.Compose
      transforms:
        - "@load_image"
        - {_target_: monai.transforms.SelectItemsd, keys: image}
        - {_target_: monai_ext.transforms.RandOrientedCropd, keys: image, size: "@patch_size", shift: 1000000}  # anywhere
    dataset:
      _target_: monai.data.CacheDataset
      data: "$@split['train']"
      transform: "@train#preprocessing"
      cache_rate: "@cache_rate"
      copy_cache: false
      progress: false
    trainer:
      prepare_batch: {_target_: monai_ext.engines.StainPrepareBatch, network: "@network_def"}
  validate:
    +handlers:
      - {_target_: monai_ext.handlers.StainTemplateFitter, reference: "@template_images"}

inference:
  quality: 90
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_image"]}
  postprocessing: {_target_: monai.transforms.Compose, transforms: []}
  dataset: {data: "@inputs"}
  handlers: []
  run:
    - {_target_: monai_ext.bundle.load_weights, network: "@network_def", bundle_root: "@bundle_root"}
    - {_target_: monai_ext.bundle.warn_if_simulated, bundle_root: "@bundle_root"}
    - _target_: monai_ext.inferers.normalize_files
      normalizer: "$@inferer.normalizer(@network_def)"
      inputs: "@dataset_dir"
      output_dir: "@output_dir"
      quality: "@quality"
      resume: "@resume"
      device: "@device"

evaluate:
  figures: {_target_: monai_ext.visualize.stain_figures, _mode_: callable}
