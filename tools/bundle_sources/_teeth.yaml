# What the two tooth bundles share: their data, training crops, outputs and scores.

metadata:
  references:
    - "Deep Learning Techniques for Multi-Dimensional Medical Image Analysis. PhD thesis, chapter 5."
    - "Li, Y. et al. PointCNN: convolution on X-transformed points. NeurIPS 2018."
  monai_ext:
    not_exportable: Its layers search each cloud for neighbors, which a traced graph cannot do.
    demo:
      phantoms: monai_ext.phantoms.write_teeth_phantoms
      settings: {minutes: 1.5, spacing: 1.2, queries: 600, pose_views: 4}
  network_data_format:
    inputs:
      image:
        type: tuples
        format: points
        modality: intra-oral scan
        num_channels: 7
        spatial_shape: ["*"]
        dtype: float32
        value_range: []
        is_patch_data: false
        channel_def: {"0": x in mm, "1": y in mm, "2": z in mm, "3": normal x, "4": normal y, "5": normal z, "6": area}
    outputs:
      pred:
        type: tuples
        format: logits
        spatial_shape: ["*"]
        dtype: float32
        value_range: []
        is_patch_data: false

settings:
  scale: Millimeters in one unit of the mesh files.
  jaw: The jaw, upper or lower, instead of the predicted one.
  side: "The patient's side of a partial scan, left or right, instead of the predicted one."
  numbering: "The labels' numbering: fdi, universal, palmer, or a map from each label to its FDI number. auto is fdi, unless the array's name says universal."
  palette: A map from each color, written R,G,B, to its label.
  label_array: The name of the mesh's label array, if it is an unusual one.
  misplaced_labels: "What to do if a label file has a repeated, scattered or out-of-order tooth: error, or ignore that tooth."
  spacing: The distance between the points that the backbone receives, in mm.
  normals: "The source of the normals: mesh, or pca to estimate them."
  geometry: "The point features besides the position: normals, covariance or none."
  teeth_per_crop: The minimum and maximum number of teeth in a training crop.
  queries: The number of labelled points in a training crop.
  border_weight: How much more often a point at a label's boundary is sampled.
  pose_views: Training views for the pose network in each sample.
  augment: Trim, stretch and mirror crops, remove teeth, close their gaps, and add model bases.
  clean: Give a tooth's small islands and holes the surrounding label.
  crease_weight: How strongly label boundaries follow the creases of the mesh; 0 disables it.
  tooth_meshes: Also write one mesh for each tooth.

shared:
  jaw: null
  side: null
  scale: 1.0
  normals: mesh
  geometry: normals
  backbone: {_target_: monai_ext.networks.PointCNN, spacing: "@spacing", geometry: "@geometry"}
  load_image: {_target_: monai_ext.transforms.LoadJawd, spacing: "@spacing", scale: "@scale", normals: "@normals"}
  clean: true
  crease_weight: 0.7

labelled:
  numbering: auto
  palette: null
  label_array: null
  misplaced_labels: error
  load_label: &load_label
    _target_: monai_ext.transforms.LoadJawLabelsd
    numbering: "@numbering"
    palette: "@palette"
    array: "@label_array"
    misplaced_labels: "@misplaced_labels"
    scale: "@scale"
  check:
    _target_: monai.transforms.Compose
    transforms: ["@load_label", {_target_: monai_ext.transforms.AlignJawd, scale: "@scale", facts_only: true}]
  cases: {_target_: monai_ext.data.read_jaw_cases, source: "@dataset_dir", patient_pattern: "@patient_pattern", inspect: "@check"}
  labelled_preprocessing: {_target_: monai.transforms.Compose, transforms: [{<<: *load_label, keep_transposed: true}, "@load_image"]}
  labelled_postprocessing: {_target_: monai_ext.transforms.LabelVerticesd, jaw: "@jaw", clean: "@clean", crease_weight: "@crease_weight"}

train:
  batch_size: 2
  learning_rate: 0.006
  val_interval: 10
  queries: 1500
  border_weight: 3.0
  pose_views: 3
  augment: true
  optimizer: {_target_: monai_ext.engines.ConvMuon, params: "$@network.parameters()", lr: "@learning_rate"}
  crop:
    _target_: monai_ext.transforms.RandJawCropd
    teeth: "@teeth_per_crop"
    queries: "@queries"
    border_weight: "@border_weight"
    views: "@pose_views"
    augment: "@augment"
  train:
    preprocessing:
      _target_: monai.transforms.Compose
      transforms: ["@load_label", "@load_image", {_target_: monai_ext.transforms.AlignJawd, scale: "@scale"}, "@crop"]
    dataset:
      _target_: monai.data.CacheDataset
      data: "$@split['train']"
      transform: "@train#preprocessing"
      copy_cache: false
      progress: false
    dataloader:
      collate_fn: {_target_: monai_ext.engines.collate_jaws, _mode_: callable}
    trainer:
      prepare_batch: {_target_: monai_ext.engines.JawPrepareBatch}

inference:
  tooth_meshes: false
  inputs: {_target_: monai_ext.data.read_jaw_inputs, sources: "@dataset_dir", output_dir: "@output_dir"}
  preprocessing: {_target_: monai.transforms.Compose, transforms: ["@load_image"]}
  postprocessing: {_target_: monai_ext.transforms.LabelVerticesd, jaw: "@jaw", clean: "@clean", crease_weight: "@crease_weight", refuse: true}
  writer: {_target_: monai_ext.data.TeethWriter, output_dir: "@output_dir", tooth_meshes: "@tooth_meshes"}

evaluate:
  figures: {_target_: monai_ext.visualize.TeethFigures, scale: "@scale"}
