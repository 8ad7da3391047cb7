"""What holds a worker in."""
