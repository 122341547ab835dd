"""The conformance kit for model plugins, which users import as `areno.testing`."""
