"""Datasets, and the way from an image file to a model input."""
