"""Small tokenizers of each kind that goes into a GGUF file, beside a model that has room for them."""

import base64
import json
import re

import tokenizers as tk
import transformers

from tests.support.models import write_llama

SIZE = 480
TEXT = "It's 1234567 o'clock, and the mill's DON'T open.\n\nSee a/b.c:\n/x  = f(y_2); abc中文def 98!"
_CORPUS = re.findall(r"(?=(.{2,6}))", TEXT, re.DOTALL)  # Unsplit, so that other splitting rules give other tokens.

_ENDING, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UP, _LOW = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K = (
    rf"{_LEAD}{_UP}*{_LOW}+{_ENDING}?|{_LEAD}{_UP}+{_LOW}*{_ENDING}?|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
) + _SPACES
# As the releases spell them, and whether they set ignore_merges.
PATTERNS = {
    "qwen35": ([f"{_ENDING}|{_LEAD}" + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES], False),
    "dbrx": (
        [
            r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
            r"|\s*[\r\n]|\s+(?!\S)|\s+"
        ],
        False,
    ),
    "gpt-4o": ([_O200K], True),
    "tekken": ([_O200K.replace(f"{_ENDING}?", "").replace("{1,3}", "")], True),
    "kimi-k2": ([r"[\p{Han}]+|" + _O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace("/", "")], True),
    "deepseek-v3": (
        [
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
            " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ],
        False,
    ),
}  # fmt: skip


def _trained(model, specials, corpus=_CORPUS, pre_tokenizer=None, **settings):
    tokenizer = tk.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizer.model.get_trainer()
    for name, value in {
        "vocab_size": SIZE - 20,
        "special_tokens": specials,
        "show_progress": False,
        **settings,
    }.items():
        setattr(trainer, name, value)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def byte_level(name, specials=("<pad>", "<start>", "<stop>")):
    patterns, ignore_merges = PATTERNS[name]
    last = tk.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model = tk.models.BPE(ignore_merges=ignore_merges)
    tokenizer = _trained(model, list(specials), pre_tokenizer=last, initial_alphabet=last.alphabet())
    splits = [tk.pre_tokenizers.Split(tk.Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer, tokenizer.decoder = tk.pre_tokenizers.Sequence([*splits, last]), tk.decoders.ByteLevel()
    return tokenizer


def _pieces(specials):
    corpus = [part.replace(" ", "\u2581") for part in _CORPUS if "\n" not in part]
    trained = _trained(tk.models.BPE(), [*specials, *(f"<0x{byte:02X}>" for byte in range(256))], corpus)
    model = json.loads(trained.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def _word_pieces(**keywords):
    specials = ["[PAD]", "[SEP]", "[CLS]", "[UNK]", "[MASK]"]
    corpus, split = [part.lower() for part in _CORPUS], tk.pre_tokenizers.BertPreTokenizer()
    return transformers.BertTokenizer(_trained(tk.models.WordPiece(), specials, corpus, split).get_vocab(), **keywords)


def tokenizer_of(kind, **keywords):
    """As transformers has it."""
    if kind == "llama":
        return transformers.LlamaTokenizer(**_pieces(["<unk>", "<s>", "</s>"]), add_bos_token=True, **keywords)
    if kind == "gemma":
        return transformers.GemmaTokenizer(
            **_pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]), add_bos_token=True
        )
    if kind == "bert":
        return _word_pieces(**keywords)
    roles = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<stop>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=byte_level(kind), **roles)


def write_model(folder, tokenizer=None):
    write_llama(folder, vocab_size=SIZE)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def _ranked_bytes(tokenizer):
    """Its tokens in order, in base64."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    bytes_of = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    ids = tokenizer.get_vocab()
    return [base64.b64encode(bytes(map(bytes_of.get, text))).decode() for text in sorted(ids, key=ids.get)]


def write_kimi(folder):
    """Returns what encodes a text as Kimi's files ask."""
    tokenizer = byte_level("kimi-k2", specials=())
    ranked = _ranked_bytes(tokenizer)
    (write_model(folder) / "tiktoken.model").write_text("".join(f"{text} {id}\n" for id, text in enumerate(ranked)))
    added = {len(ranked) + at: {"content": text, "special": True} for at, text in enumerate(["[BOS]", "[EOS]"])}
    config = {"added_tokens_decoder": added, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "TikTokenTokenizer"}))
    return lambda text: tokenizer.encode(text).ids


def write_tekken(folder):
    """The same for Mistral's. It lists one token more than it uses, and no special ones."""
    tokenizer = byte_level("tekken", specials=())
    ranked = [*_ranked_bytes(tokenizer), base64.b64encode(b"1234567").decode()]
    sizes = {"default_vocab_size": 20 + len(ranked) - 1, "default_num_special_tokens": 20}
    vocab = [{"rank": rank, "token_bytes": text} for rank, text in enumerate(ranked)]
    tekken = {"config": {"pattern": PATTERNS["tekken"][0][0], **sizes}, "vocab": vocab}
    (write_model(folder) / "tekken.json").write_text(json.dumps(tekken))
    return lambda text: [1, *(20 + id for id in tokenizer.encode(text).ids)]
