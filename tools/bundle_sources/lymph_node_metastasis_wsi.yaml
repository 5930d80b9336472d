metadata:
  name: Lymph-node metastases in whole slides
  task: Find breast-cancer metastases in H&E slides of lymph nodes, and stage each patient
  description: A patch classifier that runs densely over a slide, a dense CRF, and Camelyon's rules for lesions and stages.
  references:
    - "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis, sections 3.3 and 3.4."
  data_source: PatchCamelyon (Veeling et al. 2018), cut from Camelyon16; CC0. The network starts from ImageNet weights
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_slide_phantoms
      settings:
        network_def: {_target_: monai_ext.networks.OrientedPatchNet}
        <<: &compact
          learning_rate: 0.003
          crop_size: 64
        epochs: 3
        steps_per_epoch: 50
        patches_per_class: 200
        validation_patches: 25
  network_data_format:
    inputs:
      image:
        type: image
        format: RGB
        modality: H&E histology
        num_channels: 3
        spatial_shape: [180, 180]
        dtype: float32
        value_range: [0, 255]
        is_patch_data: true
        channel_def: {"0": red, "1": green, "2": blue}
    outputs:
      pred:
        type: probabilities
        format: classification
        num_channels: 2
        spatial_shape: []
        dtype: float32
        value_range: []
        is_patch_data: true
        channel_def: {"0": normal, "1": tumor}

settings:
  mpp: Micrometers per pixel of the files that do not state theirs.
  model_mpp: Micrometers per pixel that the network receives.
  unscaled_shapes: The [height, width] of the patches that are accepted without a resolution. Training records them.
  classes: The class names. With null, they come from the patches' labels, or are normal and tumor.
  tumor_classes: The classes that form lesions. By default, those with a name such as tumor.
  normalizer: "A stain normalizer for all images, in training and inference: macenko, reinhard, vahadane, dcgmm or gan."
  normalizer_reference: The normalizer's reference, as an image or saved statistics. The run stores the statistics.
  normalizer_tile_size: The tile size in pixels at which a slide is normalized; null fits it once. Training on patches sets their size.
  max_novelty: A slide is not staged if a larger fraction of its tissue is unlike the training tissue. 1 accepts any.
  refine_boundaries: Refine each lesion's boundary at 4 µm before it is measured.
  viewer_files: Also write each slide's lesions as ASAP XML, and an overview image.
  bootstrap_scans: The progress of the run, from 0 to 1, at which training slides are scanned for false positives.
  bootstrap_pixel_ratio: Pixels scanned for false positives per pixel trained on. With null, all slides are scanned.
  classifier_patch_size: The patch size of a network that is not a PatchClassifier.
  tumor_groups: The annotation groups that mark tumor.
  mask_value: The value of tumor in a mask that has several values besides 0.
  label_rule: A patch is tumor if its center is (centre), or if over 20% of it is (share).
  patches_per_class: The maximum number of training patches from one slide and class.
  validation_patches: Validation patches from one slide and class.
  crop_size: The side of a training crop, in pixels.
  crop_shift: The maximum offset of a crop from the patch's center, in pixels.
  crop_warp: The maximum relative stretch of a crop. Above 0, crops are also rotated.
  false_positive_share: The fraction of the samples drawn from the false positives.
  jpeg2000_ratio: The JPEG 2000 compression ratio of the training patches.
  crf_search_slides: The number of validation slides on which the CRF is tuned.
  orientations: Average a patch's prediction over its eight rotations and flips.
  threshold: The tumor probability at which a lesion's boundary lies.
  min_score: A lesion with a lower score is neither reported nor staged.
  temperature: The divisor of the logits that calibrates the probabilities. Training fits it.
  use_crf: Refine the heatmap with the dense CRF.
  crf: The arguments of SlideCRF.

shared:
  mpp: null  # of the files that do not state theirs
  model_mpp: 0.97
  unscaled_shapes: [[96, 96]]
  classes: [normal, tumor]
  tumor_classes: null
  class_order: "@classes"
  class_count: "$len(@class_order)"
  normalizer: null
  normalizer_reference: null
  normalizer_tile_size: null
  stain_normalizer: {_target_: monai_ext.inferers.make_normalizer, _disabled_: "$@normalizer is None", method: "@normalizer", reference: "@normalizer_reference"}
  temperature: 0.899  # of the included weights
  calibration: {_target_: monai_ext.inferers.load_patch_calibration, bundle_root: "@bundle_root", temperature: "@temperature"}
  max_novelty: 0.5
  refine_boundaries: true
  network_def: {_target_: monai_ext.networks.ResidualPatchNet, depths: [1, 1, 1], num_classes: "@class_count"}
  classifier_patch_size: 96  # of a network that is no PatchClassifier
  classifier: {_target_: monai_ext.networks.adapt_patch_classifier, network: "@network_def", patch_size: "@classifier_patch_size"}
  patch_size: "$@classifier.patch_size"
  threshold: 0.5
  min_score: 0.9
  use_crf: true
  crf: {sigma: 1.0, smoothness_weight: 0.5, low_weight: 2.0, high_weight: 2.0, low_sigma: 1.0, high_sigma: 1.0, features: 5, solver: standard}
  load_patch: {_target_: monai_ext.transforms.LoadPatchd, keys: image, mpp: "@model_mpp", size: "@patch_size", unscaled_shapes: "@unscaled_shapes", normalizer: "@stain_normalizer"}
  orientations: true
  inferer: {_target_: monai_ext.inferers.PatchProbabilityInferer, orientations: "@orientations", patch_size: "@patch_size", calibration: "@calibration"}
  slide_inferer:
    <<: &scan
      _target_: monai_ext.inferers.SlideHeatmapInferer
      mpp: "@model_mpp"
      patch_size: "@patch_size"
      normalizer: "@stain_normalizer"
      normalizer_tile_size: "@normalizer_tile_size"
      classes: "@class_order"
      tumor_classes: "@tumor_classes"
    features: "$@crf.get('features', 5) * @with_crf"
    calibration: "@calibration"
    max_novelty: "@max_novelty"
  analysis: {_target_: monai_ext.inferers.SlideAnalysis, threshold: "@threshold", min_score: "@min_score", crf: "$@crf if @with_crf else None", refine_boundaries: "@refine_boundaries"}

labelled:
  with_crf: true  # scoring compares with and without
  tumor_groups: null
  mask_value: null
  cases:
    _target_: monai_ext.data.read_metastasis_cases
    source: "@dataset_dir"
    patient_pattern: "@patient_pattern"
    mpp: "@mpp"
    tumor_groups: "@tumor_groups"
    mask_value: "@mask_value"
    classes: "@classes"
    tumor_classes: "@tumor_classes"
  labelled_preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_patch"]}

train:
  classes: null
  temperature: 1.0
  class_order: {_target_: monai_ext.data.get_patch_classes, cases: "@cases"}
  unscaled_shapes: {_target_: monai_ext.data.find_unscaled_shapes, cases: "@cases", patch_size: "@patch_size"}
  # A run that was trained on patch files alone has never seen a slide's stain estimate.
  normalizer_tile_size: "$@load_patch(@cases[0])['image'].shape[-1] if @normalizer and {case['is_slide'] for case in @cases} == {False} else None"
  epochs: 10
  steps_per_epoch: 200
  learning_rate: 0.002
  batch_size: 32
  patches_per_class: 2000
  validation_patches: 100
  label_rule: centre
  network: {network: "@classifier"}
  crop_size: "$80 if @classifier is @network_def else @patch_size"
  crop_shift: 12
  crop_warp: 0.22
  false_positive_share: 0.1
  bootstrap_scans: [0.4, 0.7]
  bootstrap_pixel_ratio: 0.5
  jpeg2000_ratio: 1
  crf_search_slides: 6
  mixed_precision: true
  pretrained: true
  pretrain: "$@classifier.load_pretrained if @pretrained else None"
  colour_jitter: {_target_: monai_ext.transforms.RandScannerJitterd, keys: image, strength: 0.7}
  random_normalization: {_target_: monai_ext.transforms.RandStainNormalized, keys: image, prob: "$0.2 * (@normalizer is None)"}
  scan_artifacts: {_target_: monai_ext.transforms.RandScanArtifactsd, keys: image, prob: 0.15}
  crop: {_target_: monai_ext.transforms.RandOrientedCropd, keys: image, size: "@crop_size", shift: "@crop_shift", warp: "@crop_warp"}
  compress: {_target_: monai_ext.transforms.JPEG2000Compressd, keys: image, ratio: "@jpeg2000_ratio"}
  patches: &patches
    _target_: monai_ext.data.sample_patches
    cases: "$@split['train']"
    mpp: "@model_mpp"
    size: "@patch_size"
    per_class: "@patches_per_class"
    rule: "@label_rule"
    seed: "@seed"
  loss: {_target_: monai_ext.losses.PatchLoss}
  optimizer: {_target_: monai_ext.engines.ConvMuon, params: "$@network.parameters()", lr: "@learning_rate", weight_decay: 0.05}
  mining:
    _target_: monai_ext.handlers.HardExampleMining
    sampler: "@train#sampler"
    difficulty: {_target_: monai_ext.losses.false_positive_margin, _mode_: callable}
    share: "@false_positive_share"
    hardest: 0.1
  run_resolved:
    temperature: "@temperature"
    use_crf: "@use_crf"
    crf: "@crf"
    classes: "@class_order"
    class_order: "@class_order"
    unscaled_shapes: "@unscaled_shapes"
    normalizer_tile_size: "@normalizer_tile_size"
    normalizer_reference: "$@stain_normalizer and dict(@stain_normalizer.reference)"
  run_metadata:
    network_data_format:
      inputs:
        image:
          spatial_shape: ["@patch_size", "@patch_size"]
          value_range: "$[0, 255] if @classifier is @network_def else [-2.1, 2.6]"  # standardized as for ImageNet
      outputs:
        pred:
          num_channels: "@class_count"
          channel_def: "${str(index): name for index, name in enumerate(@class_order)}"
  train:
    load:
      _target_: monai.transforms.Compose
      transforms:
        - {_target_: monai_ext.transforms.LoadPatchd, keys: image, mpp: "@model_mpp", size: "$min(@patch_size, @crop.transform.span) if @jpeg2000_ratio == 1 else @patch_size", normalizer: "@stain_normalizer"}
        - "@compress"
    preprocessing: {_target_: monai.transforms.Compose, transforms: ["@crop", "@random_normalization", "@colour_jitter", "@scan_artifacts"]}
    dataset: {_target_: monai_ext.data.LazyPatchDataset, data: "@patches", load: "@train#load", transform: "@train#preprocessing"}
    sampler: {weights: {_target_: monai_ext.data.balanced_weights, patches: "@patches", classes: "@class_order"}}
    inferer: {_target_: monai_ext.engines.MixedPrecisionInferer, enabled: "@mixed_precision"}
    +handlers:
      - _target_: monai_ext.handlers.FalsePositiveRescan
        cases: "$@split['train']"
        dataset: "@train#dataset"
        network: "@network_def"
        inferer: *scan
        mining: "@mining"
        scans: "@bootstrap_scans"
        pixel_ratio: "@bootstrap_pixel_ratio"
      - _target_: monai_ext.handlers.PatchCalibrator
        calibration: "@calibration"
        network: "@network_def"
        classifier: "@classifier"
        output_dir: "@output_dir"
        resolved: "@run_resolved"
        training: "@patches"
        validation: "@validate#dataset#data"
        load: "@validate#preprocessing"
        max_patches: "$min(1000, max(32, @epochs * @steps_per_epoch * @batch_size // 10))"
      - _target_: monai_ext.handlers.SlideCRFSearch
        cases: "$@split['val']"
        network: "@network_def"
        inferer: "@slide_inferer"
        analysis: "@analysis"
        output_dir: "@output_dir"
        resolved: "@run_resolved"
        slides: "$@crf_search_slides * @select"
  validate:
    dataset:
      data: {<<: *patches, cases: "$@split['val']", per_class: "@validation_patches"}
    preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_patch", "@compress"]}
    inferer: {_target_: monai_ext.inferers.PatchProbabilityInferer, patch_size: "@patch_size"}
    postprocessing: {_target_: monai.transforms.Compose}
    scoring: {_target_: monai_ext.metrics.MetastasisScoring, classes: "@class_order"}

inference:
  probabilities: false
  viewer_files: true
  ensemble: []
  patient_pattern: null
  inputs: {_target_: monai_ext.data.read_metastasis_inputs, sources: "@dataset_dir", patient_pattern: "@patient_pattern", mpp: "@mpp", output_dir: "@output_dir"}
  with_crf: "@use_crf"
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_patch"]}
  postprocessing: {_target_: monai.transforms.Compose, transforms: ["@analysis"]}
  writer: {_target_: monai_ext.handlers.MetastasisWriter, output_dir: "@output_dir", cases: "@inputs", resume: "@resume", probabilities: "@probabilities", classes: "@class_order", viewer_files: "@viewer_files"}
  dataset: {data: "$@writer.pending()"}
  handlers: [{_target_: monai_ext.handlers.ProgressReporter, title: Predicting}, "@writer"]
  evaluator:
    <<: &evaluator
      _target_: monai_ext.engines.SlideEvaluator
      device: "@device"
      dataset: "@dataset"
      network: "@network_def"
      inferer: "@inferer"
      slide_inferer: "@slide_inferer"
      postprocessing: "@postprocessing"
      val_handlers: "@handlers"
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}

evaluate:
  labelled_postprocessing: {_target_: monai.transforms.Compose, transforms: ["@analysis"]}
  scoring: {_target_: monai_ext.metrics.MetastasisScoring, use_crf: "@use_crf", classes: "@class_order"}
  feature_embedding: {_target_: monai_ext.handlers.PatchFeatureEmbedding, classes: "@class_order", load_patch: "@load_patch", patch_size: "@patch_size"}
  figures: {_target_: monai_ext.visualize.MetastasisFigures, use_crf: "@use_crf", classes: "@class_order"}
  evaluator: *evaluator

multi_gpu_train:
  network: {network: "@classifier"}

configs:
  jpeg2000_study:
    bundle_root: {_target_: monai_ext.bundle.own_root}
    dataset_dir: null
    output_dir: jpeg2000_study
    ratios: [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 164, 256]
    shared_ratio: 48
    max_f1_drop: 0.03
    preset: null
    settings: {}
    resume: false
    run:
      - _target_: monai_ext.bundle.run_compression_study
        bundle: "@bundle_root"
        data: "@dataset_dir"
        output: "@output_dir"
        ratios: "@ratios"
        shared_ratio: "@shared_ratio"
        max_f1_drop: "@max_f1_drop"
        preset: "@preset"
        settings: "@settings"
        resume: "@resume"

presets:
  compact:
    network_def: {_target_: monai_ext.networks.OrientedPatchNet, num_classes: "@class_count"}
    <<: *compact
  ensemble:
    network_def:
      _target_: monai_ext.networks.PatchEnsemble
      members:
        - {_target_: monai_ext.networks.OrientedPatchNet, num_classes: "@class_count"}
        - {_target_: monai_ext.networks.ResidualPatchNet, num_classes: "@class_count"}
  paper:
    network_def: {_target_: monai_ext.networks.InceptionPatchNet, stride: 64, num_classes: "@class_count"}
    model_mpp: 0.49
    crf#solver: proximal
    orientations: false
    refine_boundaries: false
    learning_rate: 0.0001
    optimizer: {_target_: torch.optim.AdamW, params: "$@network.parameters()", lr: "@learning_rate", weight_decay: 0.05, fused: true}
    epochs: 50
    bootstrap_pixel_ratio: null
    random_normalization#prob: 0
    scan_artifacts#prob: 0
    crop_size: 299
    crop_shift: 0
    crop_warp: 0.0
    colour_jitter: {_target_: monai_ext.transforms.RandHSLJitterd, keys: image}
    loss: {_target_: monai_ext.losses.PatchLoss, label_smoothing: 0.0}
  encoder:
    encoder: resnet50.a1_in1k
    freeze_encoder: true
    encoder_learning_rate: 0.00002
    network_def:
      _target_: monai_ext.networks.EncoderPatchNet
      encoder: "@encoder"
      frozen: "@freeze_encoder"
      patch_size: "@classifier_patch_size"
      num_classes: "@class_count"
    model_mpp: "$@network_def.encoder.spec.mpp or 0.97"
    crop_size: "@patch_size"
    learning_rate: 0.001
    optimizer: {_target_: torch.optim.AdamW, params: "$@network_def.group_parameters(@encoder_learning_rate)", lr: "@learning_rate", weight_decay: 0.05, fused: true}
    run_resolved#encoder: "$@network_def.encoder.spec.to_dict()"  # without a local path, and sufficient offline
