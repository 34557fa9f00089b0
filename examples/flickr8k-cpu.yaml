# 900 Flickr8k images in English, in a few minutes on two cores. Chosen on the validation split.
captions: Flickr8k.token.txt
min_count: 4
max_words: 16
batch_size: 32
lr: 0.002
dropout: 0.35
epoch_size: 15
patience: 3
