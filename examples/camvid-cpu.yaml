# CamVid in under 15 minutes on two CPU cores. docs/benchmarks.md has the score.
epoch_size: 26
batch_size: 8
lr: 0.001
decoder_channels: [128, 64, 64]
crop_size: 160
scale: 0.8
scale_jitter: 1.3
dice: 1.0
eval_every: 13
num_workers: 0
