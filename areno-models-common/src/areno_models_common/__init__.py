"""The layers and parsers that model families are built from. `areno.plugin` exports them."""
