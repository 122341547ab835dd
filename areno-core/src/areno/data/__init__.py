"""This package finds datasets, reads them as they were written, and recognises their layouts."""
