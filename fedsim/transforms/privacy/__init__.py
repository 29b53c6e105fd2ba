"""The mathematics of privacy, with no transport: the accountant, its ledger, and the secure sum."""
