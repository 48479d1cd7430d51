"""Small sentencepiece tokenizers. They start a sequence with a space, and fall back on bytes."""

import functools
import string

from tokenizers import Tokenizer, normalizers
from transformers import LlamaTokenizer

KINDS = ("llama", "legacy", "normalizer")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def llama(legacy=False):
    words = ["▁Hi", "▁there", "▁red", "▁green", "▁blue", "▁ab"]
    merges = [(word[:end], word[end]) for word in words for end in range(1, len(word))]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *string.ascii_letters, *dict.fromkeys(a + b for a, b in merges)]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    return LlamaTokenizer(vocab, merges, legacy=legacy, add_bos_token=True, chat_template=TEMPLATE)


@functools.cache
def backend(kind):
    """The three ways in which a tokenizer.json asks for the leading space."""
    tokenizer = Tokenizer.from_str(llama(kind == "legacy").backend_tokenizer.to_str())
    if kind == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    return tokenizer
