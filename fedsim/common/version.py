"""The version, apart from the package's own module, which names all the rest."""

__version__ = "0.2.0"
