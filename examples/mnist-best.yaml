# MNIST in under five minutes on two CPU cores. docs/internals/benchmarks.md has the score.
epoch_size: 20
batch_size: 64
lr: 0.04
hold: 0.2
distortion: 0.7
label_smoothing: 0.1
val_share: 0.05
steps_per_call: 5
