"""What every other package uses: errors, files, tensors in messages, and keyed randomness."""
