"""`--speedup`: removes channels and branches by the target's cost, and then recovers the accuracy.

The files here edit the ONNX graph. Those in `recovery/` need PyTorch, and are imported only when a model is pruned.
"""
