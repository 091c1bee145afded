"""The exchange of gradients and weights, with no arithmetic in between."""
