# What the two needle bundles share.

metadata:
  task: Find a needle, its tip and its plane in 3D ultrasound
  references:
    - "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis. Thesis, chapter 4."
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_needle_phantoms
      settings: {minutes: 1, phantom_backgrounds: 2}
  network_data_format:
    inputs:
      image:
        type: image
        format: magnitude
        description: compress_echoes of a volume from NormalizeUltrasound, in cubic voxels of the config's spacing
        modality: US
        num_channels: 3
        dtype: float32
        value_range: []
        is_patch_data: true
    outputs:
      pred:
        num_channels: 2
        dtype: float32
        value_range: []
        is_patch_data: true
        channel_def: {"0": background, "1": needle}

settings:
  series: "The DICOM series to read where there are several: its number, description, modality or UID. Also the scene of an OME-TIFF."
  output_formats: Formats to write in addition for DICOM inputs, from dicom_seg (the default), rtstruct and slicer.
  needle_free: Declare that a data set without any masks holds no needle.
  spacing: The voxel size in mm that the network receives. It is fixed by training.
  beam_axis: "The voxel axis along which depth increases: 0, 1 or 2, or 0-, 1- or 2- if it decreases."
  axis: "The model of the shaft: straight, parabolic or auto."
  diameters: The needle diameters in mm to which a measured one is rounded; null never rounds.
  min_confidence: The confidence at which a needle is reported.
  confidence_offset: The offset of the confidence's log odds. Training fits it to the false positives in the validation volumes.
  max_needles: The maximum number of needles that are reported in one volume.
  check_echo: Require a needle to be brighter than its surroundings.
  candidates: The number of candidate lines that get a refinement pass.
  prior_offset: The offset of the log odds away from the best candidates, where needle voxels are much rarer than in training.
  search_bias: The offset added to the log odds of the first pass. A higher one makes fainter lines candidates.
  simulated_share: The fraction of the samples with a simulated needle.
  simulated_copies: Simulated versions of each needle-free scan that are scored.
  simulated_needles: The maximum number of needles in one of those versions.
  phantom_backgrounds: Synthetic speckle volumes that are added to the training data.
  warped_backgrounds: Warped copies of the needle-free scans that are added to the training data.
  aligned_share: The fraction of the samples whose needle lies in a plane of the sample.
  rotated_share: The fraction of the samples that are rotated by an arbitrary angle.
  false_positive_share: The fraction of the samples drawn from the worst false positives.
  simulate_anatomy: Also train on simulated vessels, folded sheets, second needles and fluid-filled cavities.
  harvested_fraction: The fraction of the samples at the false positives that a search of the training volumes finds.
  harvest_schedule: The fractions of the training at which that search runs.
  harvest_margin: That search skips the voxels within this many voxels of a labeled needle.
  update_learning_rate: A constant learning rate from the first search on; null keeps the schedule.

shared:
  spacing: 0.5
  beam_axis: null
  axis: auto
  min_confidence: 0.5
  confidence_offset: 0.0
  max_needles: 32
  check_echo: true
  diameters: null
  candidates: 3
  prior_offset: -5.0
  search_bias: 0.5
  mixed_precision: true
  outside: {_target_: pydoc.locate, path: monai_ext.transforms.needle.intensity.OUTSIDE}  # what the networks see beyond a volume
  forward: {_target_: monai_ext.engines.MixedPrecisionInferer, enabled: "@mixed_precision"}
  inferer:
    _target_: monai_ext.inferers.NeedleInferer
    dense: "@dense"
    spacing: "@spacing"
    beam_axis: "@beam_axis"
    candidates: "@candidates"
    axis: "@axis"
    check_echo: "@check_echo"
    forward: "@forward"
    max_needles: "@max_needles"
    prior_offset: "@prior_offset"
    search_bias: "@search_bias"
  fit:
    _target_: monai_ext.transforms.FitNeedled
    keys: pred
    details: true
    axis: "@axis"
    check_echo: "@check_echo"
    min_confidence: "@min_confidence"
    confidence_offset: "@confidence_offset"
    max_needles: "@max_needles"
    diameters: "@diameters"
    beam_axis: "@beam_axis"

labelled:
  series: null
  needle_free: false
  cases:
    _target_: monai_ext.data.read_needle_cases
    source: "@dataset_dir"
    patient_pattern: "@patient_pattern"
    needle_free: "@needle_free"
    series: "@series"
  simulator: {_target_: monai_ext.phantoms.NeedleSimulator}
  simulated_copies: 8
  simulated_needles: 1
  labelled_preprocessing:
    _target_: monai_ext.transforms.LoadNeedleCase
    spacing: "@spacing"
    beam_axis: "@beam_axis"
    simulator: "@simulator"
    max_simulated: "@simulated_needles"
  labelled_postprocessing: "@fit"
  scoring: {_target_: monai_ext.metrics.NeedleScoring, beam_axis: "@beam_axis"}

train:
  steps_per_epoch: 200
  val_interval: 20
  select: false  # the rate falls to 0, so the last weights are the best, and a few needles would choose by chance
  learning_rate: 0.01
  batch_size: 4
  simulated_share: null
  phantom_backgrounds: 24
  warped_backgrounds: 12
  harvested_fraction: 0.15
  simulate_anatomy: true
  harvest_schedule: [0.3, 0.5, 0.7]
  update_learning_rate: null
  harvest_margin: 3
  harvest_inferer: "@dense"
  optimizer: {_target_: monai_ext.engines.ConvMuon, params: "$@network.parameters()", lr: "@learning_rate"}
  diameters: "$@train#dataset.diameters or @simulator.diameters"
  run_resolved: {diameters: "@diameters", confidence_offset: "@confidence_offset"}
  run_metadata:
    monai_ext: {simulated: "$@simulated or not any('label' in case for case in @cases)"}
  train:
    dataset:
      _target_: monai_ext.data.NeedleSiteDataset
      data: "$@split['train']"
      load: "@labelled_preprocessing"
      transform: "@train#preprocessing"
      spacing: "@spacing"
      beam_axis: "@beam_axis"
      simulated_share: "@simulated_share"
      variants: "@warped_backgrounds"
      harvested_fraction: "@harvested_fraction"
      backgrounds:
        _target_: monai_ext.phantoms.speckle_backgrounds
        count: "$@phantom_backgrounds * bool(@cases)"
        spacing: "@spacing"
        seed: "@seed"
    sampler: {weights: "$@train#dataset.weights"}
    dataloader:
      collate_fn: {_target_: monai_ext.data.join_samples, _mode_: callable}
    inferer: "@forward"
    +handlers:
      - _target_: monai_ext.handlers.FalsePositiveHarvester
        dataset: "@train#dataset"
        network: "@network_def"
        inferer: "@harvest_inferer"
        schedule: "@harvest_schedule"
        learning_rate: "@update_learning_rate"
        margin: "@harvest_margin"
      - _target_: monai_ext.handlers.NeedleCalibrator
        cases: "$@split['val']"
        load: "@labelled_preprocessing"
        network: "@network_def"
        inferer: "@inferer"
        output_dir: "@output_dir"
        resolved: "@run_resolved"
  validate:
    dataset:
      data: {_target_: monai_ext.data.with_simulated_needles, cases: "$@split['val']", copies: 2}

inference:
  series: null
  output_formats: null
  probabilities: false
  ensemble: []
  inputs: {extensions: [.nii, .nii.gz, .nrrd, .nhdr, .mha, .mhd, .dcm], series: "@series"}
  preprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai_ext.transforms.LoadScand, keys: image}
      - {_target_: monai_ext.transforms.NormalizeUltrasoundd, keys: image}
  postprocessing: {_target_: monai.transforms.Compose, transforms: ["@fit"]}
  writer:
    _target_: monai_ext.visualize.NeedleWriter
    output_dir: "@output_dir"
    probabilities: "@probabilities"
    beam_axis: "@beam_axis"
    formats: "@output_formats"
  evaluator:
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}

evaluate:
  held_out:
    _target_: monai_ext.data.simulated_evaluation
    held_out: {_target_: monai_ext.bundle.held_out_cases, cases: "@cases", bundle_root: "@bundle_root", subset: "@subset"}
    copies: "@simulated_copies"
  figures: {_target_: monai_ext.visualize.NeedleFigures, beam_axis: "@beam_axis", network: "@network_def", inferer: "@inferer"}
