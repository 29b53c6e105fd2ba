"""Who talks to whom in a federation with no server model, and with what weights."""
