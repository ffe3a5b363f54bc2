"""Decides whether a model is safe to ship.

`comparison` runs a candidate beside the reference and only measures. `numeric`, `agreement`, `accuracy` and `deviation`
turn those measurements into checks, under a `policy` and with the numbers in `limits`. `verdict` sums the checks up.
"""
