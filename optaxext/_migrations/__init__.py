"""All that is needed only to open what an earlier version stored.

- `structures` knows the modules and classes that pickles name, and the fields that Flax and Orbax have written.
- `values` converts the arrays, for `Checkpointer.restore` and `checkpoint.upgrade`. Its part for open
  accumulation windows is in `accumulators`.

Two releases were called 0.1.0. The text says "the first 0.1.0" or "the second 0.1.0" where they differ.
"""
