"""The judge, the workers that run audited code, and what lies between them."""
