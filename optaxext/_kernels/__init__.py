"""Kernels that take all of Adafactor's statistics from one read of the gradient.

With whole rows at hand their new R is known, so the column sums of g^2 and of g^2 / R can be accumulated together, and
the update's RMS follows from those two vectors. Pallas is not loaded until a kernel is chosen.
"""
