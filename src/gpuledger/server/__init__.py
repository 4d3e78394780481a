"""`serve`: the running ledger, as metrics, JSON and a web page."""
