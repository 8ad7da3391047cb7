"""One adapter for each layout of repo. They parse, and never import."""
