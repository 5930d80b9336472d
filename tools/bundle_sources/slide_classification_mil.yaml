metadata:
  name: Slide classification from diagnoses
  task: Classify whole slides, learning from one label per slide
  description: Attention-based multiple-instance learning on the patch features of a frozen encoder.
  references:
    - "Ilse, Tomczak and Welling. Attention-based Deep Multiple Instance Learning. ICML 2018."
  monai_ext:
    folds_share_cache: true
    required_modules: [h5py]
    demo:
      phantoms: monai_ext.phantoms.write_diagnosis_phantoms
      settings:
        encoder: {name: test_resnet, pretrained: false, input_size: 32, mpp: 0.97}
        epochs: 3
        steps_per_epoch: 100
        learning_rate: 0.002
        patch_fraction: 0.5
  network_data_format:
    inputs:
      image:
        type: series
        format: magnitude
        modality: histology features
        num_channels: 384
        spatial_shape: ["*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {}
    outputs:
      pred:
        type: probabilities
        format: classification
        num_channels: 2
        spatial_shape: []
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": normal, "1": tumor}

settings:
  encoder: "A timm name, a Hugging Face id, a local model directory, or a mapping of options. By default that of the feature files, or else resnet50.a1_in1k."
  encoder_weights: The checkpoint of the run's encoder, if the run has no copy and it cannot be downloaded.
  patch_size: The side of a patch in pixels. By default the encoder's input size.
  model_mpp: Micrometers per pixel of the patches. By default the encoder's own, or else 0.5.
  min_tissue: The minimum tissue fraction of a patch.
  mpp: Micrometers per pixel of the files that do not state theirs.
  slide_dir: The directory of the slides that a table lists. By default the table's directory is searched.
  feature_dir: The directory of the feature files of the slides that a table lists.
  slide_column: The name of the table's column of slides.
  label_column: The name of the table's column of diagnoses.
  trust_features: Accept feature files whose encoder or scale cannot be verified.
  cache_dir: A directory that keeps the preprocessed inputs for further runs.
  cache_gb: The memory for cached training data, in GB.
  patch_fraction: The fraction of a slide's patches in one training sample. Raise it if a few patches decide the class.

shared:
  mpp: null
  slide_dir: null
  feature_dir: null
  slide_column: null
  encoder_weights: null
  trust_features: false
  plan: {_target_: monai_ext.inferers.plan_slide_training, cases: []}
  network_def:
    _target_: monai_ext.networks.AttentionMIL
    in_channels: "$@plan['features']['feature_count']"
    out_channels: "$len(@plan['classes'])"
  inferer:
    _target_: monai_ext.inferers.BagProbabilityInferer
    check_encoder: "$not (@plan['features']['encoder'] or @trust_features)"
  feature_source: &source
    _target_: monai_ext.inferers.SlideFeatureSource
    provenance: "$@plan['features']"
    runs: ["@bundle_root"]
    weights: "@encoder_weights"
    mpp: "@mpp"
    trust_features: "@trust_features"
    device: "@device"
  load_features: {_target_: monai_ext.transforms.LoadSlideFeaturesd, keys: image, source: "@feature_source"}

labelled:
  label_column: null
  cases:
    _target_: monai_ext.data.read_diagnosis_cases
    source: "@dataset_dir"
    slide_dir: "@slide_dir"
    feature_dir: "@feature_dir"
    slide_column: "@slide_column"
    label_column: "@label_column"
    patient_pattern: "@patient_pattern"
  labelled_preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_features"]}

train:
  encoder: null
  patch_size: null
  model_mpp: null
  min_tissue: 0.1
  epochs: 10
  steps_per_epoch: 200
  batch_size: 4
  learning_rate: 0.0002
  val_interval: 10  # a few validation slides would choose among the epochs by chance
  patch_fraction: 0.25
  cache_dir: null
  cache_gb: 2.0
  plan:
    _target_: monai_ext.inferers.plan_slide_training
    cases: "@cases"
    encoder: "@encoder"
    patch_size: "@patch_size"
    model_mpp: "@model_mpp"
    min_tissue: "@min_tissue"
    initial_plan: {_target_: monai_ext.bundle.read_earlier_plan, init: "@init"}
    device: "@device"
  training_source: {<<: *source, runs: ["@bundle_root", "@init"]}
  feature_cache: "$@cache_dir or @run_folder.path / '.cache'"
  split: {split: {cases: "$@training_source.cache_features(@cases, @feature_cache)"}}
  pretrain: "$(lambda: @network_def.calibrate(@train#dataset.read_bags())) if hasattr(@network_def, 'calibrate') else None"
  calibrator: {_target_: monai_ext.handlers.SlideCalibrator, network: "@network_def", split: "@split", classes: "$@plan['classes']", select: "@select", seed: "@split_seed"}
  loss: {_target_: torch.nn.CrossEntropyLoss}
  optimizer: {_target_: torch.optim.AdamW, params: "$@network.parameters()", lr: "@learning_rate", weight_decay: 2.0, fused: true}
  run_resolved: {plan: "@plan", encoder: null}  # the plan has the encoder, without its local path
  run_metadata:
    network_data_format:
      inputs: {image: {num_channels: "$@plan['features']['feature_count']"}}
      outputs:
        pred:
          num_channels: "$len(@plan['classes'])"
          channel_def: "${str(index): name for index, name in enumerate(@plan['classes'])}"
  train:
    preprocessing:
      _target_: monai.transforms.Compose
      transforms: [{_target_: monai_ext.transforms.RandPatchSubsetd, keys: image, fraction: "@patch_fraction"}]
    dataset:
      _target_: monai_ext.data.FeatureBagDataset
      data: "$@calibrator.training_cases"
      classes: "$@plan['classes']"
      transform: "@train#preprocessing"
      cache_gb: "@cache_gb"
    sampler: {weights: "$@train#dataset.weights"}
    dataloader: {collate_fn: {_target_: monai_ext.data.collate_bags, _mode_: callable}}
    +handlers:
      - {_target_: monai_ext.handlers.EncoderWriter, source: "@training_source", cases: "$@split['train']", output_dir: "@output_dir"}
  validate:
    +handlers: ["@calibrator"]
    postprocessing: {_target_: monai.transforms.Compose}
    scoring: &scoring {_target_: monai_ext.metrics.SlideScoring, classes: "$@plan['classes']"}
  +initialize: &check [{_target_: monai_ext.bundle.check_required_modules, bundle: "@bundle_root"}]
  +run: ["$@cache_dir or @training_source.remove_cache(@feature_cache)"]  # a finished run keeps no patient data

inference:
  +initialize: *check
  ensemble: []
  inputs:
    _target_: monai_ext.data.read_diagnosis_inputs
    sources: "@dataset_dir"
    slide_dir: "@slide_dir"
    feature_dir: "@feature_dir"
    slide_column: "@slide_column"
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_features"]}
  postprocessing: {_target_: monai.transforms.Compose}
  renderer: &renderer {_target_: monai_ext.visualize.AttentionRenderer, network: "@network_def", slide_dir: "@slide_dir"}
  writer:
    _target_: monai_ext.handlers.SlidePredictionWriter
    output_dir: "@output_dir"
    cases: "@inputs"
    classes: "$@plan['classes']"
    renderer: "@renderer"
    resume: "@resume"
  dataset: {data: "$@writer.pending()"}
  handlers: [{_target_: monai_ext.handlers.ProgressReporter, title: Predicting}, "@writer"]
  evaluator:
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}

evaluate:
  +initialize: *check
  labelled_postprocessing: {_target_: monai.transforms.Compose}
  scoring: *scoring
  renderer: *renderer
  feature_embedding: {_target_: monai_ext.handlers.FeatureEmbedding, classes: "$@plan['classes']"}
  figures: {_target_: monai_ext.visualize.SlideFigures, scoring: "@scoring", renderer: "@renderer"}

presets:
  mean_pooling:
    network_def#pooling: mean
