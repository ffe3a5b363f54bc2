"""The parts of pruning that need gradients, and so PyTorch: saliency, the least-squares refit, and distillation."""
