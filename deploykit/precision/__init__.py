"""Precision is a plan: made once from the float graph and some images, and written into the graph for any dialect."""
