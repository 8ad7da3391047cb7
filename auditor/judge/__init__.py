"""The trusted core: it draws seeds, times and checks each call, and computes the speedup."""
