"""What torch.save and torch.distributed.checkpoint write, read as data."""
