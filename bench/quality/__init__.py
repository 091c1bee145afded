"""What a faster way of training costs in loss and accuracy."""
