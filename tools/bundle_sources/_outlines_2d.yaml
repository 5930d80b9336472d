# What the bundles on the 2D dilated dense UNet share: its training, and the active contour after it.

metadata:
  references:
    - "Sengupta, D. Deep learning architectures for automated image segmentation. 2019."

settings:
  backbone: A timm model as the encoder; null for the dense encoder.
  backbone_rate_factor: The backbone's learning rate as a fraction of learning_rate.
  patch_size: The side of a training patch, in pixels.
  mirror: Average the prediction with that of the flipped image.
  use_contour: Refine the prediction with the active contour.

shared:
  use_contour: false
  size_multiple: {_target_: monai_ext.inferers.choose_size_multiple, network: "@network_def"}
  forward: {_target_: monai_ext.inferers.PaddingInferer, size_multiple: "@size_multiple"}
  before_contour: []
  contour: {_target_: monai_ext.transforms.ActiveContourd, keys: pred, iterations: 30, window: 15}

labelled:
  labelled_preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_image", "@load_label", "@normalize"]}

train:
  batch_size: 8
  mixed_precision: true
  pretrained: true
  pretrain: "$getattr(@network_def, 'load_pretrained', None) if @pretrained else None"
  backbone_rate_factor: "$0.1 if @pretrained else 1.0"
  loss: {_target_: monai_ext.losses.LesionDiceLoss}
  optimizer: "$@adamw if @backbone else @muon"
  muon: {_target_: monai_ext.engines.ConvMuon, params: "$@network.parameters()", lr: "@learning_rate"}
  adamw:
    _target_: torch.optim.AdamW
    lr: "@learning_rate"
    fused: true
    params: "$@network_def.parameter_groups(@backbone_rate_factor * @learning_rate) if hasattr(@network_def, 'parameter_groups') else @network.parameters()"
    weight_decay: 0.05
  train:
    inferer:
      _target_: monai_ext.inferers.PaddingInferer
      size_multiple: "@size_multiple"
      forward: {_target_: monai_ext.engines.MixedPrecisionInferer, enabled: "@mixed_precision"}
    trainer:
      loss_function: {_target_: monai_ext.losses.MultiLevelLoss, loss: "@loss"}
  run_metadata:
    network_data_format:
      _target_: monai_ext.bundle.describe_segmentation_format
      forward: "@forward"
      patch_size: ["@patch_size", "@patch_size"]

inference:
  probabilities: false
  ensemble: []
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_image", "@normalize"]}
  postprocessing:
    _target_: monai.transforms.Compose
    transforms:
      - {_target_: monai.transforms.CopyItemsd, keys: pred, names: probabilities, _disabled_: "$not @probabilities"}
      - {_target_: monai.transforms.Compose, transforms: "@before_contour"}
      - {_target_: monai.transforms.Compose, transforms: ["@contour"], _disabled_: "$not @use_contour"}
      - {_target_: monai_ext.transforms.MostLikelyClassd, keys: pred}
  writer: {_target_: monai_ext.data.SegmentationWriter, output_dir: "@output_dir", probabilities: "@probabilities"}
  evaluator:
    ensemble: {_target_: monai_ext.bundle.load_ensemble, runs: "@ensemble", bundle_root: "@bundle_root", device: "@device"}
