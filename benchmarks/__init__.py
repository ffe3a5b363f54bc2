"""Measurements on the shared models, each beside its target: `make acceptance`."""
