"""Image captioning: caption files, words, cached features and BLEU."""
