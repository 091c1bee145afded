"""The update on the servers."""
