"""What a run keeps on disk. docs/run-folder.md describes the format."""

FORMAT = 2
