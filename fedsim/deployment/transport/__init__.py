"""Envelopes over Flower's SuperLink and SuperNode. It uses Flower's private names, so check it on an upgrade."""
