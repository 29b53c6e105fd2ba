"""The two halves of a method, and the messages between them."""
