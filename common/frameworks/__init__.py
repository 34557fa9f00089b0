"""One package for each framework: it sets up the device, and has a State and the sources of batches.

digests   cheap digests of the parts of a state
imagenet  pretrained encoders, for any of them
in_use    the global generators and the tensors of whichever ones the script has imported
plain     any state as plain data, which loads without running code
unsaved   the optimizers and schedulers that a script has left out of its State
"""
