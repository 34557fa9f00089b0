# Every key of the nested format.
net: DBnetPP
seed: 3
device_target: None
context_mode: graph
device_id: 0
mix_precision: True
run_eval: True
eval_iter: 10
all_reduce_fusion_config: [40, 80]
backbone: {initializer: resnet50, pretrained: True, pretrained_ckpt: r50.ckpt}
segdetector: {in_channels: [256, 512, 1024, 2048], inner_channels: 256, k: 50, bias: False, adaptive: True, serial: False}
loss: {eps: 1e-6, l1_scale: 10, bce_scale: 5, bce_replace: bceloss}
optimizer:
  type: momentum
  momentum: 0.9
  weight_decay: 0.0001
  lr: {base_lr: 0.005, target_lr: 0.0, warmup_epoch: 3, factor: 0.9}
dataset:
  class: IC15
  is_show: False
  is_icdar2015: True
  num_workers: 6
  prefetch_size: 16
  short_side: 736
  random_angle: [-10, 10]
  random_crop: {max_tries: 50, min_crop_side_ratio: 0.1}
train:
  img_dir: ic15/train_images
  gt_dir: ic15/train_gts
  img_format: .jpg
  output_dir: out
  log_filename: train
  start_epoch_num: 0
  total_epochs: 900
  batch_size: 8
  save_steps: 100
  max_checkpoints: 3
  is_transform: True
  is_eval_before_saving: True
  pretrained_ckpt: None
  shrink_ratio: 0.4
  min_text_size: 8
  thresh_min: 0.3
  thresh_max: 0.7
  dataset_sink_mode: False
eval:
  img_dir: ic15/test_images
  gt_dir: ic15/test_gts
  img_format: .jpg
  eval_size: [640, 1152]
  show_images: False
  image_dir: shown
  thresh: 0.3
  box_thresh: 0.55
  max_candidates: 1000
  unclip_ratio: 1.5
  polygon: False
  dest: binary
