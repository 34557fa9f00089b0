# 900 Flickr8k images in English, in a few minutes on two cores. docs/internals/benchmarks.md has the score.
captions: Flickr8k.token.txt
min_count: 4
max_words: 16
encoder: dinov2_small
attention_grid: 4
hidden_size: 256
batch_size: 32
lr: 0.002
ema_decay: 0.99
dropout: 0.35
epoch_size: 10
patience: 3
