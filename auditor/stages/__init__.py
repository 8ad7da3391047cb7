"""The steps of one comparison: each runs the arms and writes what it sees into a ledger."""
