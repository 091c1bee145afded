"""Whether the verdict is right, and what its accounting costs."""
