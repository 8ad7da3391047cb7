"""What a benchmark script times, and how."""
