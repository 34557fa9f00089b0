"""Scene text detection: labels, augmentation, target maps, boxes, the ICDAR protocol and the sample."""
