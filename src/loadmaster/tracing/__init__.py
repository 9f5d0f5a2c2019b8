"""The memory ledger, and running a model with shapes but no data. Context managers only: no global patch."""
