# ICDAR 2015 on two CPU cores: a narrow pyramid, small crops and Adam. docs/internals/benchmarks.md has the score.
epoch_size: 36
batch_size: 6
optimizer: adam
lr: 0.0006
imagenet_tag: tv_in1k
ema_decay: 0.995
weight_decay: 0
warmup_epochs: 1
inner_channels: 96
crop_size: 192
scale_range: [0.75, 1.6]
text_crops: 0.8
val_share: 0.08
eval_every: 1000
eval_size: [1056, 1888]
unclip_ratio: 2
num_workers: 0
