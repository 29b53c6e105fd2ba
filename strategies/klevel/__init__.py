"""The relay of decentralized K-level optimization."""
