"""The ways of keeping ranks in step. Each recognises itself in one rank's trace, and describes that as a ``Reduction``.

Start at ``registry.py``. These words are used throughout:

- A *pass* is one backward pass. Its *ready order* is the order in which autograd produced the gradients, and a
  gradient's place in that order, ``ready``, is its only identity, since a trace names no parameters.
- A gradient's *hook* is the span in which autograd stores it. DDP's reducer copies it and launches buckets there.
- A *call* is one collective on this rank, usually given as its position in ``Trace.collectives``. Its *role* is what it
  is for.
- A *wrapper* is one ``DistributedDataParallel``, and a *slot* is a parameter's place in a bucket.
- A *unit* is a sharded strategy's bucket: the parameters whose gradients are reduced together.
"""
