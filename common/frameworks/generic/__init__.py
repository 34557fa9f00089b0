"""What serves every framework. Nothing here imports one.

digests  cheap digests of the parts of a state
in_use   the global generators and the tensors of whichever frameworks the script has imported
plain    any state as plain data, which loads without running code
unsaved  the optimizers and schedulers that a script has left out of its State
"""
