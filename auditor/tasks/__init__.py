"""Finds a repo's tasks, with one adapter for each layout. Adapters parse audited code, and never import it."""
