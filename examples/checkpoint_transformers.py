"""Fill a language model from a folder in a bucket, without a local copy. Needs transformers.

python examples/checkpoint_transformers.py gs://bucket/distilgpt2
"""

import json
import sys

import transformers

import tffs


def load_model(folder: str) -> transformers.PreTrainedModel:
    with tffs.open(f"{folder}/config.json", "rb") as file:
        config = transformers.AutoConfig.for_model(**json.load(file))
    model = transformers.AutoModelForCausalLM.from_config(config)
    with tffs.open_checkpoint(folder) as checkpoint:
        checkpoint.load_into(model, progress=True)
    return model.eval()


if __name__ == "__main__":
    print(f"{load_model(sys.argv[1]).num_parameters():,} parameters")
