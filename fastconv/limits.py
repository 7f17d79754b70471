"""Limits on what a checkpoint may ask for. Each is far above real use, and bounds the time and memory of a refusal."""

MAX_JSON_BYTES = 100_000_000  # Also for a safetensors header, as in the reference library.
MAX_JSON_VALUES = 10_000_000
MAX_JSON_DEPTH = 100

MAX_CODE_BYTES = 4 << 20  # Of a model's own Python file, as far as it is searched for imports.

MAX_YAML_BYTES = 2_000_000

MAX_GGUF_HEADER_BYTES = 256 << 20
MAX_GGUF_KEYS = 10_000
MAX_GGUF_TEXTS = 10_000_000  # In all its lists together.
MAX_TOKENIZER_BYTES = 100_000_000
MAX_TOKEN_LENGTH = 4096  # Of a token whose merges are derived.

MAX_PICKLE_BYTES = 256 << 20
MAX_PICKLE_STEPS = 20_000_000
# A distributed checkpoint's index takes 70 steps for each chunk, and a chunk's archive over 1,000 bytes.
STORED_BYTES_PER_INDEX_STEP = 10
MAX_PICKLE_DEPTH = 1000

# Times the stored size, beyond ALWAYS_INFLATED bytes. Real weights deflate to about four fifths.
MAX_INFLATION = 100
ALWAYS_INFLATED = 64 << 20

MAX_TENSORS = 1_000_000  # In one file, and in one model.
MAX_AXES = 32
MAX_LAYERS = 10_000
MAX_EXPERTS = 10_000
MAX_HIDDEN_SIZE = 2**20
MAX_SIZE = 2**31  # Any other size in a config.
MAX_RANKS = 65536

MAX_ADAPTER_NAMES = 10_000  # In one list of an adapter's config.
# For all of an adapter's regular expressions together. Plain names are looked up, and do not count.
MAX_PATTERN_SECONDS = 1.0
MAX_PATTERN_LENGTH = 100_000  # In characters, with repeats such as {9} written out.
