"""Load a language model from a folder in a bucket, without a local copy. Needs transformers.

python examples/checkpoint_transformers.py gs://bucket/distilgpt2 ["A prompt to continue"]
"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from tffs.integrations.transformers import from_pretrained

if __name__ == "__main__":
    model = from_pretrained(AutoModelForCausalLM, sys.argv[1])
    print(f"{model.num_parameters():,} parameters")
    for prompt in sys.argv[2:]:
        tokenizer = from_pretrained(AutoTokenizer, sys.argv[1])
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
        print(tokenizer.decode(tokens[0]))
