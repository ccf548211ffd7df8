"""Training and ensembling."""
