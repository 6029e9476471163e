"""Tiny random models of many architectures, with inputs for them."""

import tokenizers
import torch
import transformers

from tffs.integrations.transformers import save_pretrained

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TEXT = SMALL | {"vocab_size": 100, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2}
IMAGE = SMALL | {"image_size": 16, "patch_size": 8}
PAIR = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
} | {"vocab_size": 100, "d_model": 16, "decoder_start_token_id": 1}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

CAUSAL = "AutoModelForCausalLM"
ARCHITECTURES = {
    "llama": (CAUSAL, DECODER),
    "qwen2": (CAUSAL, DECODER | {"tie_word_embeddings": True}),
    "gemma2": (CAUSAL, DECODER | {"head_dim": 8}),
    "gpt2": (CAUSAL, {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 100}),
    "gpt_neox": (CAUSAL, TEXT),
    "mixtral": (CAUSAL, DECODER | {"num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, DECODER | EXPERTS),
    "mamba2": (
        CAUSAL,
        {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8}
        | {"num_hidden_layers": 2, "vocab_size": 100, "chunk_size": 8},
    ),
    "llava": (
        "AutoModelForImageTextToText",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": IMAGE | {"model_type": "clip_vision_model"},
            "image_token_index": 99,
        },
    ),
    "bert": ("AutoModelForMaskedLM", TEXT),
    "vit": ("AutoModelForImageClassification", IMAGE),
    "resnet": (
        "AutoModelForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
        | {"vocab_size": 100, "decoder_start_token_id": 0},
    ),
    "bart": ("AutoModelForSeq2SeqLM", PAIR),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        PAIR
        | {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 20}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
    ),
}


def build(name, seed=0, **changes):
    """The Auto class, and a model."""
    auto, settings = getattr(transformers, ARCHITECTURES[name][0]), ARCHITECTURES[name][1]
    torch.manual_seed(seed)
    model = auto.from_config(transformers.AutoConfig.for_model(name, **settings | changes))
    with torch.no_grad():
        for parameter in model.parameters():  # Else norms and biases equal their initial values.
            parameter.add_(torch.randn_like(parameter) / 20)
    return auto, model.eval()


def make_tokenizer():
    words = {word: number for number, word in enumerate(["?", "a", "b", "<image>"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="?", model_input_names=names
    )


def seed_bucket(url):
    """A model and a tokenizer, for the manual's examples."""
    save_pretrained(build("llama")[1], url)
    save_pretrained(make_tokenizer(), url)


def inputs_for(model):
    kind, seeded = model.config.model_type, torch.Generator().manual_seed(1)
    tokens = torch.tensor([[5, 17, 42, 8]])
    image = torch.randn(1, 3, 16, 16, generator=seeded).to(model.dtype)
    if kind == "llava":
        return {"input_ids": torch.tensor([[5, 99, 99, 99, 99, 8]]), "pixel_values": image}
    if kind == "whisper":
        return {"input_features": torch.randn(1, 8, 20, generator=seeded).to(model.dtype)}
    return {"pixel_values": image} if kind in ("vit", "resnet") else {"input_ids": tokens}


def outputs_of(model):
    """The logits, and what it generates."""
    inputs = inputs_for(model)
    more = {"decoder_input_ids": torch.tensor([[1, 7]])} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        logits = model(**inputs, **more)[0].float().tolist()
    if not model.can_generate():
        return logits, None
    return logits, model.generate(**inputs, max_new_tokens=4, do_sample=False).tolist()


def assert_same_model(found, expected):
    assert type(found) is type(expected) and found.training == expected.training
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert len(list(found.parameters())) == len(list(expected.parameters()))
    assert outputs_of(found) == outputs_of(expected)
    settings = [model.config.to_dict() | {"_name_or_path": ""} for model in (found, expected)]
    assert settings[0] == settings[1]
    if expected.can_generate():
        assert found.generation_config.to_dict() == expected.generation_config.to_dict()
