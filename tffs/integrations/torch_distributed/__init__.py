"""Storage for torch.distributed.checkpoint, on GCS or the local disk."""

from tffs.integrations.torch_distributed.reader import TffsReader

__all__ = ["TffsReader"]
