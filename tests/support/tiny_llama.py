"""A tiny random Llama with SmolLM2's tokenizer."""

import functools

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = {
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save_tiny_llama(folder, spread=None, **fields):
    """`spread` randomises every weight, since transformers leaves norms and biases constant."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**FIELDS | fields))
    if spread:
        for name, weight in model.named_parameters():
            weight.data = torch.normal(float("norm" in name), spread, weight.shape)
    model.to(torch.bfloat16).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def _tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOL)
