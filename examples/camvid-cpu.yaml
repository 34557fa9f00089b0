# CamVid in under 15 minutes on two CPU cores, with the built-in encoder. docs/internals/benchmarks.md has the score.
epoch_size: 40
batch_size: 8
lr: 0.002
encoder_lr_factor: 0.15
imagenet_tag: tv_in1k
cpu_bfloat16: true
ema_decay: 0.99
decoder_channels: [128, 64, 64]
crop_size: 160
scale: 0.8
scale_jitter: 1.3
color_jitter: 0.4
dice: 1.0
flip_eval: true
eval_every: 1000
num_workers: 0
