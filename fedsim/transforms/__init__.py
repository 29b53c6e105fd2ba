"""What happens to a request and its replies on the way: privacy, compression and simulated bad clients."""
