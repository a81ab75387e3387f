"""Finds the attention in a traced model, and runs it fused.

`tracking` follows a product's axes to a softmax and a second product. `reading` turns the ops between them into
`formulas`, `softmax` proves that they normalise, and `matching` states the result as one `Attention`. `choice` picks
a kernel for it: one of `kernels` that has passed its `proof`, or else `blocks`. `fusion` is the pass.
"""
