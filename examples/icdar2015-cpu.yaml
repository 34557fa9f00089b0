# ICDAR 2015 on two CPU cores: a narrow pyramid, small crops and Adam. docs/benchmarks.md has the score.
epoch_size: 28
batch_size: 6
optimizer: adam
lr: 0.0015
weight_decay: 0
warmup_epochs: 1
inner_channels: 96
crop_size: 192
scale_range: [0.75, 1.6]
text_crops: 0.8
val_share: 0.08
eval_every: 1000
thresh: 0.5
box_thresh: 0.7
unclip_ratio: 1.5
num_workers: 0
