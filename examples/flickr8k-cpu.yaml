# 900 Flickr8k images in English, in a few minutes on two cores.
captions: Flickr8k.token.txt
epoch_size: 30
batch_size: 32
lr: 0.002
hidden_size: 256
dropout: 0.4
