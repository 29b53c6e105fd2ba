"""The mathematics of privacy, with no transport: the accountant, its ledger, and secure aggregation."""
