"""ONNX plumbing, with no knowledge of tasks or targets."""
