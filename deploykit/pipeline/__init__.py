"""The order of stages for each command, and all the wiring."""
