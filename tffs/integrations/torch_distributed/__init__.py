"""Storage for torch.distributed.checkpoint, on GCS or the local disk."""

from tffs.integrations.torch_distributed.reader import TffsReader
from tffs.integrations.torch_distributed.writer import TffsWriter

__all__ = ["TffsReader", "TffsWriter"]
