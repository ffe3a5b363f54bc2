"""TensorRT 8.5 to 11, and TensorRT-RTX. Features are found by name, since RTX counts its versions from 1."""
