"""The original AReno's spellings, over ours. `areno.api` and `areno.models` offer them."""
