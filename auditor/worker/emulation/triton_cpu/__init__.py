"""Brings Triton's interpreter in line with its compiler. These modules import Triton, so they are loaded after it."""
