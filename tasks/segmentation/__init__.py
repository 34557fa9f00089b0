"""Semantic segmentation: layouts, masks, augmentation, scores, the sample and the model package."""
