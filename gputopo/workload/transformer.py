"""Reads the shape and the size of a transformer from its Hugging Face `config.json`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from gputopo.errors import UsageError

Config = str | os.PathLike[str] | Mapping[str, Any]

_LARGEST_FILE_BYTES = 16 * 2**20
_NEXT_STEP = "Give the config.json of a decoder or encoder transformer from Hugging Face."
_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_OTHER_NAMES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab_size": ("padded_vocab_size",),
    "hidden_act": ("activation_function", "activation"),
    "dtype": ("torch_dtype",),
    "max_position_embeddings": ("n_positions", "seq_length"),
    "quantization_config": ("compression_config",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "n_shared_experts": ("num_shared_experts", "num_shared_expert", "moe_num_shared_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k", "moe_topk", "top_k_experts"),
    "decoder_sparse_step": ("interleave_moe_layer_step",),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
}
# A nested config leaves out whatever equals the default of its model type.
_LLAMA = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_LLAMA |= {"intermediate_size": 11008, "vocab_size": 32000, "tie_word_embeddings": False}
_NESTED_DEFAULTS: dict[str, Mapping[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8},
    "qwen2": _LLAMA | {"intermediate_size": 22016, "vocab_size": 151936},
    "llama4_text": {"tie_word_embeddings": False},
    "gemma3_text": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"vocab_size": 262208},
}
_GIVEN_FOR_EACH_LAYER = (
    "intermediate_size",
    "moe_intermediate_size",
    "num_experts",
    "n_shared_experts",
    "num_experts_per_tok",
)
_UNSUPPORTED = {
    "an encoder-decoder model": ("is_encoder_decoder",),
    "a model with state-space layers": ("state_size", "ssm_state_size", "mamba_d_state", "d_state"),
    "a model whose layers are described one by one": ("block_configs", "ffn_config"),
}
# One layer in so many sees every token, where the config does not list the kinds of layer.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "llama4_text": 4, "cohere2": 4}
_LEFT_UNQUANTIZED = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_BITS_OF_A_METHOD = {"mxfp4": 4.25, "nvfp4": 4.5, "fp4": 4.5, "fp8": 8, "int8": 8}

_Dimension = Annotated[int, msgspec.Meta(ge=1, le=10**7)]
_Extra = Annotated[int, msgspec.Meta(ge=0, le=10**7)]


class Weights(NamedTuple):
    """Parameters or bytes, by how much of them a token reads."""

    embedding: float  # one row, unless it is also the output's matrix
    shared: float  # all
    experts: float  # those of its own experts


class Cache(NamedTuple):
    """What the attention layers keep of each token."""

    heads: int  # 1 for latent attention, which every GPU keeps whole
    head_values: int
    full_layers: int
    window_layers: int
    window: int
    state_values: int = 0  # of all the layers of linear attention, for each request


class Transformer(NamedTuple):
    layers: int
    hidden_size: int
    heads: int
    counts: Weights  # of the language model, without any vision or audio encoder
    sizes: Weights | None  # as they are served; None if they are quantized in an unknown way
    weight_bytes: int | None  # as they are stored
    value_bytes: int  # of one activation or gradient
    expert_share: float  # of the experts, that one token uses
    cache: Cache
    longest_context: int  # 0 if the config does not say
    widths: tuple[int, ...]  # of the matrices outside the experts that tensor parallelism cuts
    expert_width: int
    block: int  # of quantized weights, which no cut may divide

    @property
    def parameters(self) -> int:
        return round(sum(self.counts))

    @property
    def has_experts(self) -> bool:
        return self.counts.experts > 0

    def why_not_split(self, tp: int) -> str | None:
        """The rules of vLLM, as the end of a sentence about this tensor-parallel size."""
        if self.heads % tp:
            return f"does not divide the model's {self.heads} attention heads"
        if self.cache.heads % tp and tp % self.cache.heads:
            return f"neither divides the model's {self.cache.heads} KV heads nor is their multiple"
        for width in (*self.widths, self.expert_width):
            if width % tp:
                return f"does not divide the model's width of {width}"
        for width in self.widths:
            if tp > 1 and width // tp % self.block:
                return f"cuts a width of {width} inside its quantized blocks of {self.block}"
        return None

    def tp_sizes(self, most: int = 72) -> list[int]:
        return [tp for tp in range(1, min(most, self.heads) + 1) if not self.why_not_split(tp)]

    def refusal(self, tp: int) -> UsageError:
        sizes = ", ".join(map(str, self.tp_sizes()))
        return UsageError(f"A tp of {tp} {self.why_not_split(tp)}. Use one of: {sizes}.")


class _ConfigFields(msgspec.Struct, kw_only=True):
    model_type: str = ""
    hidden_size: _Dimension
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=10**4)]
    num_attention_heads: _Dimension
    vocab_size: _Dimension
    num_key_value_heads: _Extra = 0
    multi_query: bool = False
    new_decoder_architecture: bool = True  # False in the Falcons that overstate their KV heads
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=0)] = 0
    head_dim: _Extra = 0
    intermediate_size: _Extra = 0
    hidden_act: str = "silu"
    tie_word_embeddings: bool = True
    dtype: str = "bfloat16"
    # Mixtures of experts
    num_experts: _Extra = 0
    num_experts_per_tok: _Extra = 2
    moe_intermediate_size: _Extra = 0
    intermediate_size_mlp: _Extra = 0
    n_shared_experts: _Extra = 0
    shared_expert_intermediate_size: _Extra = 0
    first_k_dense_replace: _Extra = 0
    decoder_sparse_step: _Extra = 1
    mlp_only_layers: frozenset[int] = frozenset()
    # Layers that keep only the latest tokens, or none
    sliding_window: _Extra = 0
    use_sliding_window: bool = True
    sliding_window_pattern: _Extra | str = 0
    attention_chunk_size: _Extra = 0
    full_attention_interval: _Extra = 0
    layer_types: tuple[str, ...] = ()
    linear_num_value_heads: _Extra = 0
    linear_key_head_dim: _Extra = 0
    linear_value_head_dim: _Extra = 0
    # Latent attention, as in DeepSeek
    kv_lora_rank: _Extra = 0
    q_lora_rank: _Extra = 0
    qk_nope_head_dim: _Extra = 0
    qk_rope_head_dim: _Extra = 0
    v_head_dim: _Extra = 0


def read_transformer(config: Config) -> Transformer:
    """`config` is the file, the folder that holds it, or its content as a dict."""
    if not isinstance(config, str | os.PathLike | Mapping):
        raise UsageError(f"The config is a {type(config).__name__}. Give a path or a dict.")
    name = "The config" if isinstance(config, Mapping) else os.fspath(config)
    fields = _of_the_language_model(config if isinstance(config, Mapping) else _load(Path(config)))
    for kind, signs in _UNSUPPORTED.items():
        if any(fields.get(sign) for sign in signs):
            raise UsageError(f"{name} is of {kind}, which is not supported. {_NEXT_STEP}")
    try:
        shape = msgspec.convert(fields, _ConfigFields, strict=False)
    except UnicodeError:
        cause = "it holds text that is not valid Unicode"
        raise UsageError(f"{name} is not a model config ({cause}). {_NEXT_STEP}") from None
    except msgspec.ValidationError as error:
        cause = str(error).replace("Object missing required field", "it has no").replace("$.", "")
        raise UsageError(f"{name} is not a model config ({cause}). {_NEXT_STEP}") from None
    quantization = fields.get("quantization_config") or {}
    if not isinstance(quantization, Mapping):  # it still says that the weights are quantized
        quantization = {"quant_method": "unknown"}
    return _transformer(shape, quantization)


def _transformer(s: _ConfigFields, quantization: Mapping[str, Any]) -> Transformer:
    layers, table = range(s.num_hidden_layers), s.vocab_size * s.hidden_size
    sparse = sum(_is_sparse(s, layer) for layer in layers)
    expert_width = (s.moe_intermediate_size or s.intermediate_size) if sparse else 0
    dense_width = s.intermediate_size_mlp or s.intermediate_size or 4 * s.hidden_size
    if s.model_type == "qwen":  # whose config counts both matrices of the gate
        dense_width //= 2
    shared_experts = s.n_shared_experts or int(s.model_type.startswith("llama4"))
    shared_width = shared_experts * expert_width + s.shared_expert_intermediate_size
    per_neuron = s.hidden_size * (3 if _has_gate(s) else 2)
    attention = len(layers) * _attention(s)
    feed_forward = (len(layers) - sparse) * per_neuron * dense_width
    feed_forward += sparse * (per_neuron * shared_width + s.hidden_size * s.num_experts)
    experts = sparse * per_neuron * expert_width * s.num_experts
    embedding = 0 if s.tie_word_embeddings else table

    def sizes(value_bytes: int) -> Weights | None:
        bits = _quantized_bits(quantization) if quantization else 8 * value_bytes
        if bits is None:
            return None
        of_attention = value_bytes if _spares_attention(quantization, len(layers)) else bits / 8
        shared = table * value_bytes + attention * of_attention + feed_forward * bits / 8
        return Weights(embedding * value_bytes, shared, experts * bits / 8)

    value_bytes = 4 if s.dtype.endswith("float32") else 2
    stored, head = sizes(value_bytes), s.v_head_dim or _head_size(s)
    return Transformer(
        layers=len(layers),
        hidden_size=s.hidden_size,
        heads=s.num_attention_heads,
        counts=Weights(embedding, table + attention + feed_forward, experts),
        sizes=sizes(2),  # engines serve a model of 32-bit numbers with 16-bit ones
        weight_bytes=stored and round(sum(stored)),
        value_bytes=value_bytes,
        expert_share=min(1, s.num_experts_per_tok / s.num_experts) if sparse else 1,
        cache=_cache(s),
        longest_context=s.max_position_embeddings,
        widths=(s.num_attention_heads * head, *([dense_width] if sparse < len(layers) else [])),
        expert_width=expert_width,
        block=_block(quantization),
    )


def _load(path: Path) -> Mapping[str, Any]:
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Cannot read {path}: {cause}. {_NEXT_STEP}") from None
    if len(data) > _LARGEST_FILE_BYTES:
        limit = f"{_LARGEST_FILE_BYTES >> 20} MiB"
        raise UsageError(f"{path} is not a model config (it is over {limit}). {_NEXT_STEP}")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise UsageError(f"{path} is not a model config (it is no JSON object). {_NEXT_STEP}")
    return content


def _of_the_language_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """With one name for each field, and without those that are null."""
    fields = {key: value for key, value in config.items() if value is not None}
    for usual, others in _OTHER_NAMES.items():
        if name := next((each for each in (usual, *others) if each in fields), None):
            fields[usual] = fields[name]
    for name in _GIVEN_FOR_EACH_LAYER:
        if (sizes := fields.get(name)) and isinstance(sizes, list) and {*map(type, sizes)} == {int}:
            fields[name] = sum(sizes) // len(sizes)
    nested = next((fields[key] for key in _NESTS if isinstance(fields.get(key), Mapping)), None)
    if nested is None:
        return fields
    inherited = ("dtype", "quantization_config", "tie_word_embeddings", "vocab_size")
    return {
        **_NESTED_DEFAULTS.get(str(nested.get("model_type")), {}),
        **{key: fields[key] for key in (*inherited, "is_encoder_decoder") if key in fields},
        **_of_the_language_model(nested),
    }


def _attention(s: _ConfigFields) -> int:
    hidden, heads = s.hidden_size, s.num_attention_heads
    if s.kv_lora_rank:
        query = heads * (s.qk_nope_head_dim + s.qk_rope_head_dim)
        down = hidden * (s.kv_lora_rank + s.qk_rope_head_dim)
        up = s.kv_lora_rank * heads * (s.qk_nope_head_dim + s.v_head_dim)
        queries = s.q_lora_rank * (hidden + query) or hidden * query
        return queries + down + up + heads * s.v_head_dim * hidden
    return 2 * hidden * _head_size(s) * (heads + _kv_heads(s))


def _head_size(s: _ConfigFields) -> int:
    return s.head_dim or s.hidden_size // s.num_attention_heads or 1


def _kv_heads(s: _ConfigFields) -> int:
    if s.multi_query and not s.new_decoder_architecture:
        return 1
    return s.num_key_value_heads or (1 if s.multi_query else s.num_attention_heads)


def _has_gate(s: _ConfigFields) -> bool:
    is_gated = s.hidden_act in ("silu", "swiglu") or s.model_type.startswith("gemma")
    return is_gated and bool(s.intermediate_size or s.moe_intermediate_size)


def _is_sparse(s: _ConfigFields, layer: int) -> bool:
    is_its_turn = (layer + 1) % max(1, s.decoder_sparse_step) == 0
    is_dense = layer < s.first_k_dense_replace or layer in s.mlp_only_layers
    return s.num_experts > 1 and is_its_turn and not is_dense


def _cache(s: _ConfigFields) -> Cache:
    layers = s.num_hidden_layers
    window = (s.sliding_window if s.use_sliding_window else 0) or s.attention_chunk_size
    pattern = s.sliding_window_pattern
    every = len(pattern) if isinstance(pattern, str) else pattern
    if s.layer_types:
        linear = sum(kind.startswith(("linear", "conv")) for kind in s.layer_types)
        windowed = sum(kind.startswith(("sliding", "chunked")) for kind in s.layer_types)
    else:
        every = every or _FULL_LAYER_EVERY.get(s.model_type, 0)
        linear = layers - layers // (s.full_attention_interval or 1)
        windowed = layers - linear - (layers // every if every else 0)
    windowed = windowed if window else 0
    full = max(0, layers - linear - windowed)
    if s.kv_lora_rank:
        return Cache(1, s.kv_lora_rank + s.qk_rope_head_dim, full, windowed, window)
    state = linear * s.linear_num_value_heads * s.linear_key_head_dim * s.linear_value_head_dim
    return Cache(_kv_heads(s), 2 * _head_size(s), full, windowed, window, state)


def _spares_attention(settings: Mapping[str, Any], layers: int) -> bool:
    lists = (settings.get(key) for key in _LEFT_UNQUANTIZED)
    names = (str(name) for each in lists if isinstance(each, list) for name in each)
    whole = re.compile(r"self_attn(\.q_proj|\W*)$")
    spared = [name for name in names if whole.search(name) and "vis" not in name]
    is_pattern = any(not re.search("[0-9]", name) for name in spared)
    return settings.get("quant_method") == "mxfp4" or is_pattern or 2 * len(spared) > layers


def _block(settings: Mapping[str, Any]) -> int:
    match settings:
        case {"weight_block_size": [int(size), _]} if size > 0:
            return size
        case {"quant_method": "awq" | "gptq", "group_size": int(size)} if size > 0:
            return size
    return 1


def _quantized_bits(settings: object) -> float | None:
    """Of one weight, in the spellings of the common quantizers."""
    match settings:
        case {"bits": int(bits), "group_size": int(group)} if 0 < bits <= 32 and group > 0:
            return bits + (16 + bits) / group  # each group has a scale and a zero point
        case {"bits": int(bits) | float(bits)} | {"w_bit": int(bits)} if 0 < bits <= 32:
            return bits
        case {"load_in_4bit": True}:
            return 4
        case {"load_in_8bit": True}:
            return 8
        case {"config_groups": dict(groups)} if groups:
            return max(filter(None, map(_quantized_bits, groups.values())), default=None)
        case {"weights": {"num_bits": int(bits)}} if 0 < bits <= 32:
            return bits
        case {"quant_algo": str(method)} | {"quant_method": str(method)}:
            return next(
                (n for name, n in _BITS_OF_A_METHOD.items() if name in method.lower()), None
            )
    return None
