# CamVid in under an hour on two CPU cores. It needs the timm extra. docs/internals/benchmarks.md has the score.
encoder: convnext_pico.d1_in1k
epoch_size: 60
batch_size: 8
lr: 0.002
encoder_lr_factor: 0.2
weight_decay: 0.05
cpu_bfloat16: true
ema_decay: 0.99
decoder_channels: [128, 64, 48]
crop_size: 224
scale: 1.15
scale_jitter: 1.4
color_jitter: 0.4
dice: 1.0
flip_eval: true
eval_every: 1000
num_workers: 0
