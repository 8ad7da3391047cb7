"""One file for each check of a candidate. `order.py` lists them."""
