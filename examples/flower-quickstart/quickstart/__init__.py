"""A Flower app in the shape of the PyTorch quickstart."""
