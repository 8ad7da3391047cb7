"""Reading folders, documents and /proc, and the place of the cache."""
