"""Sparse gradients, as from `nn.Embedding(sparse=True)`, of which only the rows travel."""
