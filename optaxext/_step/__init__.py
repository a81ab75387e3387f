"""`train_step`: finds where each gradient is complete, and steps it there.

The plain step is traced into one graph, which is then reordered without changing what it computes. So nothing here
knows a model or an optimizer, and what cannot be proved safe to move stays where it was. `plan` lists the stages.
"""
