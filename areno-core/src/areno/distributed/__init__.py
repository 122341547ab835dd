"""This package starts workers on `torch.distributed`, sends them commands and watches them."""
