"""Tensors that hold no data, so that a model's own loader can say what it wants before anything is read.

block.py has `fastconv.lazy`. Inside it, guard.py sees every torch call of the thread: it queues each copy out of a
lazy tensor (pending.py), and runs the queue before anything else touches a target. A lazy tensor (tensor.py) is a
region (regions.py) of some contents (contents.py), which a reader (reader.py) makes from a recipe (recipe.py).
products.py quantizes the blocks that a recipe needs, and threads.py keeps copies from waiting beside other threads.
"""
