"""Several ranks on `torch.distributed`: who works with whom, and keeping them in step."""
