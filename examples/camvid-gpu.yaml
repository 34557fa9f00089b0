# CamVid at full size, for one GPU. UNMEASURED: only its first steps have run, on a CPU.
epoch_size: 400
batch_size: 16
lr: 0.0005
crop_size: 352
scale_jitter: 1.6
cutmix: 0.25
dice: 1.0
eval_every: 10
num_workers: 8
