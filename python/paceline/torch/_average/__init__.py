"""The update on the workers, with the mean of their gradients."""
