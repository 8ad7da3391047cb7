"""Goes on the PYTHONPATH of a worker's children under Landlock's first version, so it holds nothing else."""
