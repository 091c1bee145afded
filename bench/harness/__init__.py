"""What the benchmarks share: processes, jobs, test hosts and peers."""
