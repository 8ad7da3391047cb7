"""Reads source files and states facts about them. Nothing here runs audited code."""
