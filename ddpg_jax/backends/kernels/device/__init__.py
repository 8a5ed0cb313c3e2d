"""The Triton kernels.

`S` is a `Shape` and `T` a `Tile`. Every array has a leading axis of members. `layers` is one
network's `(W1, b1, W2, b2, W3, b3)`, and `networks` a tuple of those. The indices `i`, `k`, `j`
and `o` run over the inputs, the first hidden layer, the second, and the outputs.

The first hidden layer never reaches memory: it is computed again, a tile at a time, wherever it is
needed. Each number has one program that writes it, so there are no atomics and runs repeat exactly.
"""
