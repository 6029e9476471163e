"""Hugging Face models, tokenizers and the like, straight from and to a bucket."""

from tffs.integrations.transformers.load import from_pretrained
from tffs.integrations.transformers.save import save_pretrained

__all__ = ["from_pretrained", "save_pretrained"]
