"""One package for each framework: it sets up the device, and has a State and the sources of batches.

generic   what they share
imagenet  pretrained encoders, for any of them
"""
