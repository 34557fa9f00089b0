# The published recipe, for a GPU or NPU and all 1,000 training images.
# UNMEASURED: only its first steps have run, on a CPU.
epoch_size: 1200
batch_size: 16
optimizer: momentum
lr: 0.007
crop_size: 640
scale_range: [0.5, 3.0]
val_share: 0.05
num_workers: 8
