"""Tiny random `transformers` models of several families."""

_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
DECODERS = {
    "llama": _LLAMA | {"num_hidden_layers": 4},
    "mistral": _LLAMA | {"sliding_window": 6},
    "gemma2": _LLAMA | {"num_hidden_layers": 6, "sliding_window": 6, "head_dim": 8, "tie_word_embeddings": False},
    "qwen3": _LLAMA | {"head_dim": 16},
    "phi3": _LLAMA,
    "mixtral": _LLAMA | {"num_local_experts": 8},
    "gemma3_text": _LLAMA | {"sliding_window": 6, "head_dim": 8, "tie_word_embeddings": False},
    "falcon": _LLAMA,
    "gptj": _GPT | {"rotary_dim": 4},
    "gpt2": _GPT | {"n_layer": 4, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _LLAMA,
    "opt": _LLAMA | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mpt": {"d_model": 32, "n_layers": 2, "n_heads": 4, "max_seq_len": 256},
    "gpt_oss": _LLAMA | {"head_dim": 8, "sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_neo": {"hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 6}
    | {"attention_types": [[["global", "local"], 1]], "max_position_embeddings": 256},
}
_SEQ2SEQ = {"d_model": 32, "decoder_start_token_id": 3, "tie_word_embeddings": False}
_BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in [("layers", 2), ("attention_heads", 4), ("ffn_dim", 48)]
}
ENCODER_DECODERS = {
    "t5": _SEQ2SEQ | {"d_kv": 8, "d_ff": 48, "num_layers": 4, "num_heads": 4, "initializer_factor": 1.5},
    "bart": _SEQ2SEQ | _BART | {"init_std": 0.7, "max_position_embeddings": 256, "forced_eos_token_id": None},
}
PROMPTS = [[5, 9, 13], [7 + n * n % 80 for n in range(41)], [11]]


def tiny(family, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    common = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **common, **(DECODERS | ENCODER_DECODERS)[family] | changes)
    kind = transformers.AutoModelForCausalLM if family in DECODERS else transformers.AutoModelForSeq2SeqLM
    return kind.from_config(config, attn_implementation="eager").eval()


def greedy(model, prompt, count):
    """The new tokens of `transformers`, with no stop token."""
    import torch

    ids = torch.tensor([prompt])
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -count:].tolist()
