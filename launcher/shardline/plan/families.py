"""The footprint of the common transformers architectures, from their config alone."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shardline.config.schema import Run
from shardline.plan.footprint import Activations, Footprint, Weight, item_bytes


class Family(NamedTuple):
    """How an architecture differs from Llama, and the defaults of its config class."""

    tied: bool = False
    kv_heads: int | None = None
    head_dim: int | None = None
    norms: int = 2
    head_norms: bool = False
    fp32_norms: bool = False
    """Its norms multiply by their weight before they round, and so keep two fp32 tensors."""
    score_cap: float | None = None
    experts: bool = False


FAMILIES = {
    "llama": Family(),
    "granite": Family(),
    "phi3": Family(),
    "mistral": Family(kv_heads=8),
    "mixtral": Family(kv_heads=8, experts=True),
    "smollm3": Family(tied=True, kv_heads=4),
    "qwen2": Family(kv_heads=32),
    "qwen3": Family(kv_heads=32, head_dim=128, head_norms=True),
    "qwen3_moe": Family(kv_heads=4, head_norms=True, experts=True),
    "gemma": Family(tied=True, kv_heads=16, head_dim=256, fp32_norms=True),
    "gemma2": Family(tied=True, kv_heads=4, head_dim=256, norms=4, fp32_norms=True, score_cap=50),
    "gemma3_text": Family(tied=True, kv_heads=4, head_dim=256, norms=4, head_norms=True, fp32_norms=True),
}
KNOWN = sorted([*FAMILIES, "gpt2"])


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int
    bias: bool = False


@dataclass
class Block:
    width: int
    attention: int
    """The width of all query heads together."""
    linears: list[Linear]
    others: list[tuple[int, ...]]
    """The shapes of norms, routers and experts."""
    active: int
    """How many elements of `others` take part in each token's products."""
    eager: float
    compiled: float
    products: float
    spared: float
    """What eager mode keeps only for the gradients of the block's own weights."""


def from_config(run: Run, config: dict[str, Any], precision: str) -> Footprint | None:
    """None where only building the model would tell."""
    kind, size = config.get("model_type"), item_bytes(precision)
    if kind not in KNOWN or run.model.attention != "auto" or run.model.blocks:
        return None
    if config.get("quantization_config") or config.get("add_cross_attention"):
        return None
    tables: list[tuple[int, ...]] = []
    try:
        vocab = _count(config, "vocab_size")
        if kind == "gpt2":
            block, layers, tied = _gpt2(config, size), _count(config, "n_layer"), True
            tables = [(_count(config, "n_positions", 1024), block.width)]
        else:
            block = _decoder(kind, config, size, run.data.seq_len)
            layers, tied = _count(config, "num_hidden_layers"), FAMILIES[kind].tied
    except LookupError:
        return None
    tied, lora, width = bool(config.get("tie_word_embeddings", tied)), run.model.lora, block.width
    adapted = _adapted(block, lora.targets) if lora else []
    if adapted is None or (tables and tables[0][0] < run.data.seq_len):
        return None

    trained = lora is None
    shapes = [(layer.outputs, layer.inputs) for layer in block.linears] + block.others
    shapes += [(layer.outputs,) for layer in block.linears if layer.bias]
    weights = [Weight(shape, layers, trained) for shape in shapes]
    weights += [Weight(shape, 1, trained, table=True) for shape in tables]
    weights += [Weight((vocab, width), 1 if tied else 2, trained, table=True)]
    weights += [Weight((width,), 2 if kind == "gpt2" else 1, trained)]
    multiplied = layers * (sum(x.inputs * x.outputs for x in block.linears) + block.active) + vocab * width
    flops = (6 if trained else 4) * multiplied + 12 * layers * block.attention * run.data.seq_len
    if lora:
        for layer in adapted:
            weights += [Weight((lora.rank, layer.inputs), layers, True)]
            weights += [Weight((layer.outputs, lora.rank), layers, True)]
            flops += 6 * layers * lora.rank * (layer.inputs + layer.outputs)
        _add_adapters(block, adapted, lora.rank, lora.dropout > 0, size)

    per_block = (block.eager, min(block.compiled, block.eager), block.products, size * width)
    outside = width * (4 + 2 * size if trained else 4 + size)
    activations = Activations(*(layers * value for value in per_block), outside)  # type: ignore[call-arg]
    fused = run.train.fused_loss is not False
    return Footprint(weights, layers, vocab, width, tied, trained, fused, flops, activations, "config")


def _count(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value < 1:
        raise LookupError(key)
    return value


def _decoder(kind: str, config: dict[str, Any], size: int, seq_len: int) -> Block:
    """Llama and its relatives: RMS norms, rotary attention with shared heads, and a gated MLP."""
    family = FAMILIES[kind]
    width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    head = _count(config, "head_dim", family.head_dim or width // heads)
    kv_heads = _count({"kv": config.get("num_key_value_heads", family.kv_heads)}, "kv", heads)
    if heads % kv_heads or config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise LookupError
    q, kv = heads * head, kv_heads * head
    linears = _attention(kind, config, width, q, kv)
    others: list[tuple[int, ...]] = [*[(width,)] * family.norms, *[(head,)] * 2 * family.head_norms]
    active = routed = 0
    if family.experts:
        inner = _count(config, "moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size")
        experts = _count(config, "num_experts", config.get("num_local_experts"))
        chosen = _count(config, "num_experts_per_tok")
        others += [(experts, width), (experts, 2 * inner, width), (experts, width, inner)]
        active, inner, routed = (experts + 3 * inner * chosen) * width, inner * chosen, chosen * width
    else:
        inner = _count(config, "intermediate_size")
        bias = kind in ("llama", "granite", "smollm3") and bool(config.get("mlp_bias"))
        ups = {"gate_up_proj": 2 * inner} if kind == "phi3" else {"gate_proj": inner, "up_proj": inner}
        linears += [Linear(name, width, outputs, bias) for name, outputs in ups.items()]
        linears += [Linear("down_proj", inner, width, bias)]

    normed = family.norms * width + (q + kv) * family.head_norms
    norm_bytes = normed * (4 if family.fp32_norms else size)
    into_products = 2 * width + inner + routed
    common = size * (into_products + 2 * q + 2 * kv + 2 * inner + routed)
    if kind == "phi3":
        # Its values are a view that keeps the joint projection alive, and its attention output is copied.
        common += size * (2 * q + kv)
    scores = 0
    if config.get("attn_logit_softcapping", family.score_cap) and kind == "gemma2":
        # No fused kernel caps the scores, so they are held before and after the softmax.
        scores = heads * seq_len
        common += size * 2 * (scores + q - kv)
    # Selective recomputation keeps neither the experts' products nor those of written-out attention.
    products = q + 2 * kv + width + (0 if scores else q) + (0 if routed else 2 * inner + width)
    return Block(
        width,
        q,
        linears,
        others,
        active,
        eager=common + (4 * scores if size < 4 else 0) + size * inner + 4 * normed + norm_bytes,
        compiled=common + size * normed,
        products=size * products,
        spared=size * into_products + norm_bytes,
    )


def _attention(kind: str, config: dict[str, Any], width: int, q: int, kv: int) -> list[Linear]:
    if kind == "phi3":
        return [Linear("qkv_proj", width, q + 2 * kv), Linear("o_proj", q, width)]
    bias = kind not in ("mistral", "mixtral", "qwen2") and bool(config.get("attention_bias"))
    outputs = {"q_proj": q, "k_proj": kv, "v_proj": kv}
    linears = [Linear(name, width, count, bias or kind == "qwen2") for name, count in outputs.items()]
    return [*linears, Linear("o_proj", q, width, bias)]


def _gpt2(config: dict[str, Any], size: int) -> Block:
    width = _count(config, "n_embd")
    inner = _count(config, "n_inner", 4 * width)
    sizes = [("c_attn", width, 3 * width), ("c_proj", width, width)]
    sizes += [("c_fc", width, inner), ("c_proj", inner, width)]
    masks = 2 * width if config.get("resid_pdrop", 0.1) else 0
    compiled = size * (8 * width + 2 * inner) + masks
    # Its own GELU is written out in several steps, each of which keeps its input.
    steps = 3 if config.get("activation_function", "gelu_new") == "gelu_new" else 0
    return Block(
        width,
        width,
        [Linear(*entry, bias=True) for entry in sizes],
        [(width,)] * 4,
        0,
        eager=compiled + size * steps * inner,
        compiled=compiled,
        products=size * (6 * width + inner),
        spared=size * (2 * width + inner),
    )


def _adapted(block: Block, targets: list[str]) -> list[Linear] | None:
    named = {target for target in targets if target.lower().replace("_", "-") != "all-linear"}
    if block.active or named - {layer.name for layer in block.linears}:
        return None
    return [layer for layer in block.linears if layer.name in named or named != set(targets)]


def _add_adapters(block: Block, adapted: list[Linear], rank: int, dropout: bool, size: int) -> None:
    """A frozen layer needs no input for its gradient. An adapter does, and with dropout its own copy."""
    inputs = _distinct_inputs(adapted, block)
    narrow = size * rank * len(adapted)
    kept = (size + 1) * sum(layer.inputs for layer in adapted) if dropout else size * inputs
    block.eager += kept + narrow - block.spared
    block.compiled += kept + narrow - size * _distinct_inputs(block.linears, block)
    block.products += narrow + size * sum(layer.outputs for layer in adapted)


def _distinct_inputs(layers: list[Linear], block: Block) -> int:
    """Layers side by side share their input, and the attention kernel keeps its own output anyway."""
    shared = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
    after_attention = next(layer for layer in block.linears if layer.name in ("o_proj", "c_proj"))
    found = {shared.get(layer.name, layer.name): layer.inputs for layer in layers if layer != after_attention}
    return sum(found.values())
