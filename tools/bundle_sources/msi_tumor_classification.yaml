metadata:
  name: Tumour classification in mass spectra
  task: Classify the pixels of mass spectrometry images, and single spectra
  description: A sparse classifier of peaks, with IsotopeNet, DilationNet, a BiLSTM and PCA-LDA as presets, for imzML files.
  references:
    - "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis, chapter 2."
  monai_ext:
    demo:
      phantoms: monai_ext.phantoms.write_maldi_phantoms
      settings: {}
  network_data_format:
    inputs:
      image:
        type: series
        format: magnitude
        modality: mass spectrometry
        num_channels: 1
        spatial_shape: [27286]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": normalized intensity}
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
  label_column: The name or number of a pixel table's label column.
  patient_column: The name or number of a pixel table's patient column.
  class_names: Names of the classes, in the order of their label values.
  zero_is_class: Whether a mask's 0 is a class instead of marking unlabelled pixels.
  mz_range: The lowest and highest m/z of the model's axis.
  bins: The number of bins of the model's axis.
  smoothing: The width of a Gaussian filter, in bins; 0 disables it.
  baseline_window: The window of the baseline filter, in bins; 0 disables it.
  normalization: "How each spectrum is scaled: tic or rms."
  drift: The maximum shift of a training spectrum, in bins.
  fancy_pca: The fraction of the training spectra augmented along their principal components.
  cache_gb: The memory for cached training spectra, in GB.
  closed_form: Fit the network directly instead of by gradient descent, as PCA-LDA requires.
  recalibrate: Correct each spectrum's mass shift against the peaks of the training spectra.
  max_shift: The largest mass shift that recalibration searches, in ppm. By default 1,000, or more for broad peaks.
  reject: Give no class to a spectrum that does not resemble the training spectra, and check a file's polarity.
  use_crf: Smooth each section's map with the dense CRF.
  crf_weight: The weight of the CRF's smoothness kernel.
  crf_sigma: The width of the CRF's smoothness kernel, in pixels.

shared:
  plan: {_target_: monai_ext.data.plan_spectra_training, cases: [], train: []}
  baseline_window: "$@plan['baseline_window']"
  smoothing: 0.0
  normalization: tic
  recalibrate: true
  max_shift: null
  reject: true
  spectrum_reference:
    _target_: monai_ext.data.SpectrumReference
    reference: "$@plan.get('reference')"
    recalibrate: "@recalibrate"
    reject: "@reject"
    max_shift: "@max_shift"
  steps:
    - {_target_: monai_ext.transforms.SmoothSpectrum, sigma: "@smoothing", _disabled_: "$not @smoothing"}
    - {_target_: monai_ext.transforms.RemoveBaseline, window: "@baseline_window", _disabled_: "$not @baseline_window"}
    - {_target_: monai_ext.transforms.NormalizeSpectrum, method: "@normalization"}
  network_def:
    _target_: monai_ext.networks.IsotopeNet
    <<: &sizes
      length: "$@plan['axis']['bins']"
      out_channels: "$len(@plan['classes'])"
    channels: []
    strides: []
    local: null
    dropout: 0.0
    peak_width: "$@plan['peak_width']"
    l1: "$@plan['l1']"
  inferer: {_target_: monai_ext.inferers.SpectraInferer}
  use_crf: false
  crf_weight: 2.0
  crf_sigma: 1.0
  smooth_map:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai_ext.transforms.ApplyPixelCRFd, keys: pred, weight: "@crf_weight", sigma: "@crf_sigma", _disabled_: "$not @use_crf"}

labelled:
  label_column: null
  patient_column: null
  cases:
    _target_: monai_ext.data.read_spectra_cases
    source: "@dataset_dir"
    patient_pattern: "@patient_pattern"
    label_column: "@label_column"
    patient_column: "@patient_column"
  load_labelled:
    <<: &load
      _target_: monai_ext.transforms.LoadSpectrad
      keys: image
      axis: "$@plan['axis']"
      steps: "@steps"
      profile: "$@plan['profile']"
      reference: "@spectrum_reference"
    labels: "$@plan['labels']"
    margin: "$10 * @crf_sigma if @use_crf else 0"  # further pixels hardly change the smoothed ones
  labelled_preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_labelled"]}

train:
  epochs: 5
  batch_size: 32
  learning_rate: 0.002
  select: false  # a few validation patients would choose by chance
  mz_range: null
  bins: null
  class_names: null
  zero_is_class: null
  cache_gb: 2.0
  drift: "$@plan['peak_width'] / 4 if @plan['profile'] else 0"
  fancy_pca: 0.0
  plan:
    _target_: monai_ext.data.plan_spectra_training
    cases: "@cases"
    train: "$@split['train']"
    mz_range: "@mz_range"
    bins: "@bins"
    class_names: "@class_names"
    zero_is_class: "@zero_is_class"
    earlier: {_target_: monai_ext.bundle.read_earlier_plan, init: "@init"}
    recalibrate: "@recalibrate"
  pretrain: "$lambda: @network_def.calibrate(@train#dataset.sample(2**25)['image'])"
  loss: {_target_: monai_ext.losses.PenalizedCrossEntropy, network: "@network_def"}
  optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate", fused: true}
  closed_form: false
  plain_spectra: {_target_: monai_ext.data.SpectrumDataset, data: "$@split['train']", load: "@load_labelled", cache_gb: 0}
  run_resolved: {plan: "@plan"}
  run_metadata:
    network_data_format:
      inputs: {image: {spatial_shape: ["$@plan['axis']['bins']"]}}
      outputs:
        pred:
          num_channels: "$len(@plan['classes'])"
          channel_def: "${str(index): name for index, name in enumerate(@plan['classes'])}"
  train:
    preprocessing:
      _target_: monai.transforms.Compose
      transforms:
        - _target_: monai_ext.transforms.RandFancyPCAd
          keys: image
          spectra: "$@plain_spectra.sample(2**25)['image'] if @fancy_pca else None"
          prob: "@fancy_pca"
          _disabled_: "$not @fancy_pca"
    dataset:
      _target_: monai_ext.data.SpectrumDataset
      data: "$@split['train']"
      load: "@load_labelled"
      transform: "@train#preprocessing"
      cache_gb: "@cache_gb"
      batched: true
      jitter: {_target_: monai_ext.transforms.RandSpectrumJitter, drift: "@drift"}
    sampler: {weights: "$@train#dataset.weights"}
    dataloader: {collate_fn: $dict}
    +handlers:
      - {_target_: monai_ext.handlers.ClosedFormFit, network: "@network_def", dataset: "@train#dataset", _disabled_: "$not @closed_form"}
      - {_target_: monai_ext.handlers.MarkerWriter, output_dir: "@output_dir", network: "@network_def", dataset: "@train#dataset", plan: "@plan"}
  validate:
    postprocessing: "@smooth_map"
    scoring: {_target_: monai_ext.metrics.SpectraScoring, classes: "$@plan['classes']"}

inference:
  probabilities: true
  ensemble: []
  inputs: {_target_: monai_ext.data.read_spectra_inputs, sources: "@dataset_dir", output_dir: "@output_dir"}
  preprocessing: {_target_: monai.transforms.Compose, transforms: [*load]}
  postprocessing: "@smooth_map"
  writer:
    _target_: monai_ext.handlers.SpectraWriter
    output_dir: "@output_dir"
    cases: "@inputs"
    classes: "$@plan['classes']"
    resume: "@resume"
    probabilities: "@probabilities"
  dataset: {data: "$@writer.pending()"}
  handlers: [{_target_: monai_ext.handlers.ProgressReporter, title: Predicting}, "@writer"]
  evaluator:
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}

evaluate:
  labelled_postprocessing: "@smooth_map"
  pooled_runs: ["@bundle_root"]
  scoring:
    _target_: monai_ext.metrics.SpectraScoring
    classes: "$@plan['classes']"
    markers: {_target_: monai_ext.handlers.read_markers, runs: "@pooled_runs"}
  feature_embedding: {_target_: monai_ext.handlers.SpectraFeatureEmbedding, classes: "$@plan['classes']"}
  figures: {_target_: monai_ext.visualize.SpectraFigures, scoring: "@scoring"}

presets:
  isotopenet: &isotopenet
    network_def: &convolutional {_target_: monai_ext.networks.IsotopeNet, <<: *sizes, dropout: 0.4}
    optimizer: {_target_: torch.optim.Adam, params: "$@network.parameters()", lr: "@learning_rate", weight_decay: 0.09, fused: true}
    learning_rate: 0.0005
    drift: 0.0  # the thesis does not augment
    train#dataset#jitter#gain: 0.0
    epochs: 10
  dilationnet1:
    <<: *isotopenet
    network_def: {<<: *convolutional, dilations: [[1, 3], [9, 27], [16, 5], [2, 1]], strided_conv: 1}
  dilationnet2:
    <<: *isotopenet
    network_def: {<<: *convolutional, dilations: [[1, 3], [9, 27], [16, 48], [144, 48]], strided_conv: 1}
  bilstm:
    network_def: {_target_: monai_ext.networks.SpectrumLSTM, <<: *sizes}
    optimizer: {_target_: torch.optim.RMSprop, params: "$@network.parameters()", lr: "@learning_rate", alpha: 0.9}
    learning_rate: 0.0001
    epochs: 20
    drift: 0.0
    train#dataset#jitter#gain: 0.0
    pretrain: null
  pca_lda:
    network_def: {_target_: monai_ext.networks.PCALDA, <<: *sizes, peak_width: "$@plan['peak_width']"}
    optimizer: {_target_: torch.optim.SGD, params: "$@network.parameters()", lr: 0.0}
    closed_form: true
    epochs: 1
    pretrain: null
