"""The ledger of validation trials and holdout accesses, which cannot be rebuilt, and the rule that hides rows."""
