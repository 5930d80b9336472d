# What every bundle's configs have in common. docs/adding-a-bundle.md lists the ids that a bundle adds.

metadata:
  schema: https://github.com/Project-MONAI/MONAI-extra-test-data/releases/download/0.8.1/meta_schema_20240725.json
  version: 0.1.0
  changelog: {0.1.0: First release}
  monai_version: 1.6.2
  pytorch_version: 2.14.1
  numpy_version: 2.4.6
  required_packages_version: {monai_ext: 0.1.0}
  authors: The monai_ext developers
  copyright: Copyright (c) the monai_ext developers
  intended_use: Research use, not a medical device
  monai_ext: {format_version: 1}

settings:
  dataset_dir: "The data: a directory or a data list, and for inference also single files."
  output_dir: The directory for the run, the predictions or the report.
  device: Where the network runs, such as cpu or cuda:1. By default a GPU if there is one.
  resume: Continue an interrupted job in output_dir.
  minutes: A wall-clock budget for training. It replaces epochs.
  epochs: The length of a training that has no time budget.
  steps_per_epoch: Optimizer steps between two checkpoints.
  batch_size: Samples in one optimizer step.
  learning_rate: The peak of the learning-rate schedule.
  init: A run, bundle or weights file to start from.
  fold: K/N validates on fold K of N. By default the cases marked val, or else fold 1/5.
  split_seed: The seed that divides the patients into folds.
  group_by: "What a split keeps together: patient or lab."
  patient_pattern: A regular expression whose first group finds the patient in a file's path.
  val_interval: Epochs between two validations.
  select: Keep the weights that validate best, and let validation choose the postprocessing.
  seed: The seed of the initial weights, the sampling and the augmentation.
  num_workers: Processes that prepare batches. With null, the spare cores for a GPU on Linux, else 0.
  cuda_graph: On a GPU, replay each training step from a CUDA graph where that is possible.
  simulated: Mark the run as trained on simulated data.
  mixed_precision: Use bfloat16 where the hardware supports it.
  size_multiple: "The network's input is padded to a multiple of it: 32 for networks other than ours."
  pretrained: Start the backbone from its ImageNet weights, which are downloaded once.
  class_names: Names of the classes after the background, in the order of their mask values.
  modality: CT is windowed and MR is z-scored; auto decides from the intensities.
  window: The lowest and highest HU, instead of the range measured around the labels.
  surface_tolerance: The tolerance of the surface Dice, in mm for volumes and in pixels for 2D images.
  probabilities: Also write the class probabilities.
  ensemble: Further runs whose predictions are averaged with this one's.
  subset: "The cases to score: unseen (held out from training), val or all."

shared:
  bundle_root: {_target_: monai_ext.bundle.own_root}
  dataset_dir: null
  device: {_target_: monai_ext.bundle.choose_device}

labelled:
  patient_pattern: null
  cases: {_target_: monai_ext.data.read_cases, source: "@dataset_dir", patient_pattern: "@patient_pattern"}

train:
  output_dir: run
  minutes: null
  epochs: 20
  steps_per_epoch: 100
  learning_rate: 0.001
  val_interval: 1
  select: true
  fold: null
  split_seed: 0
  group_by: patient
  seed: 0
  num_workers: 0
  cuda_graph: false
  init: null
  pretrain: null
  resume: false
  simulated: false
  split:
    _target_: monai_ext.bundle.move_pretrained_patients
    split: {_target_: monai_ext.data.split_cases, cases: "@cases", fold: "@fold", seed: "@split_seed", by: "@group_by"}
    init: "@init"
    run_folder: "@run_folder"
  network: &network {_target_: monai_ext.bundle.for_all_processes, network: "@network_def", device: "@device"}
  optimizer: {_target_: torch.optim.AdamW, params: "$@network.parameters()", lr: "@learning_rate", fused: true}
  optimizers: ["@optimizer"]
  started: {_target_: time.monotonic}
  run_folder: {_target_: monai_ext.bundle.RunFolder, path: "@output_dir", bundle_root: "@bundle_root", resume: "@resume"}
  run_resolved: {}
  run_choices: {}
  run_metadata:
    monai_ext: {simulated: "@simulated"}
  train:
    sampler:
      _target_: torch.utils.data.WeightedRandomSampler
      weights: "$np.ones(len(@train#dataset))"
      num_samples: "$@steps_per_epoch * @batch_size"
    dataloader:
      _target_: monai_ext.engines.create_training_loader
      device: "@device"
      dataset: "@train#dataset"
      sampler: "@train#sampler"
      batch_size: "@batch_size"
      num_workers: "@num_workers"
    inferer: {_target_: monai.inferers.SimpleInferer}
    handlers:
      - _target_: monai_ext.handlers.RunHandlers
        validator: "@validate#evaluator"
        val_interval: "@val_interval"
        seed: "@seed"
        minutes: "@minutes"
        started: "@started"
        run_folder: "@run_folder"
        network: "@network_def"
        optimizers: "@optimizers"
        split: "@split"
        resolved: "@run_resolved"
        metadata: "@run_metadata"
        choices: "@run_choices"
        init: "@init"
        select: "@select"
        pretrain: "@pretrain"
    trainer:
      _target_: monai_ext.engines.CudaGraphTrainer
      cuda_graph: "@cuda_graph"
      device: "@device"
      max_epochs: "@epochs"
      train_data_loader: "@train#dataloader"
      network: "@network"
      optimizer: "@optimizer"
      loss_function: "@loss"
      inferer: "@train#inferer"
      train_handlers: "@train#handlers"
      non_blocking: true
      optim_set_to_none: true
      decollate: false
  validate:
    dataset: {_target_: monai.data.Dataset, data: "$@split['val']", transform: "@validate#preprocessing"}
    preprocessing: "@labelled_preprocessing"
    inferer: "@inferer"
    handlers:
      - {_target_: monai_ext.handlers.CaseScores, scoring: "@validate#scoring"}
    scoring: "@scoring"
    postprocessing: "@labelled_postprocessing"
    evaluator:
      _target_: monai_ext.engines.CaseEvaluator
      device: "@device"
      dataset: "@validate#dataset"
      network: "@network_def"
      inferer: "@validate#inferer"
      postprocessing: "@validate#postprocessing"
      val_handlers: "@validate#handlers"
  initialize: ["$monai.utils.set_determinism(@seed)"]
  run:
    - "@started"
    - "$@run_folder.check()"
    - {_target_: monai_ext.bundle.run_in_folder, engine: "@train#trainer", output_dir: "@output_dir", dataset_dir: "@dataset_dir"}

inference:
  output_dir: predictions
  resume: false
  inputs: {_target_: monai_ext.data.read_inputs, sources: "@dataset_dir"}
  dataset:
    _target_: monai.data.Dataset
    data: {_target_: monai_ext.bundle.pending_cases, cases: "@inputs", outputs: "$@writer.outputs", resume: "@resume"}
    transform: "@preprocessing"
  handlers:
    - {_target_: monai_ext.handlers.ProgressReporter, title: Predicting}
    - {_target_: monai_ext.handlers.PredictionWriter, write: "@writer"}
  evaluator: &evaluator
    _target_: monai_ext.engines.CaseEvaluator
    device: "@device"
    dataset: "@dataset"
    network: "@network_def"
    inferer: "@inferer"
    postprocessing: "@postprocessing"
    val_handlers: "@handlers"
  initialize: []
  run:
    - &load {_target_: monai_ext.bundle.load_weights, network: "@network_def", bundle_root: "@bundle_root"}
    - {_target_: monai_ext.bundle.warn_if_simulated, bundle_root: "@bundle_root"}
    - &run {_target_: monai_ext.bundle.run_in_folder, engine: "@evaluator", output_dir: "@output_dir", dataset_dir: "@dataset_dir"}

evaluate:
  output_dir: evaluation
  subset: unseen
  feature_embedding: null
  held_out: {_target_: monai_ext.bundle.held_out_cases, cases: "@cases", bundle_root: "@bundle_root", subset: "@subset"}
  preprocessing: "@labelled_preprocessing"
  postprocessing: "@labelled_postprocessing"
  dataset: {_target_: monai.data.Dataset, data: "$@held_out['cases']", transform: "@preprocessing"}
  handlers:
    - {_target_: monai_ext.handlers.ProgressReporter, title: Scoring}
    - _target_: monai_ext.handlers.ReportWriter
      scoring: "@scoring"
      figures: "@figures"
      output_dir: "@output_dir"
      bundle_root: "@bundle_root"
      notes: "$@held_out['notes']"
      embedding: "@feature_embedding"
  evaluator: *evaluator
  initialize: []
  run: [*load, {_target_: monai_ext.bundle.refuse_earlier_results, output_dir: "@output_dir"}, *run]

# train.json runs under torchrun as it is, but the zoo and MONAI Label look for this overlay.
multi_gpu_train:
  network: *network
