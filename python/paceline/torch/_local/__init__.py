"""Local steps: each worker trains weights of its own. worker/kvstore/local exchanges them."""
