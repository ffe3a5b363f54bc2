"""The folder that an export writes: all that a device or a CI job needs, without PyTorch."""
