"""Draft heads for tiny models, and what they should compute, written without a cache.

At position i a head reads the target's hidden state i and token i + 1, and predicts token i + 2.
Further drafts read the head's own last hidden state and its last draft.

A random head is never right. So a `target` here mostly follows its last token, and its head is built to
follow the same rule, with enough noise in both for none, some and all drafts to be accepted.
"""

from pathlib import Path

import torch
import torch.nn.functional as F

from nano_npu import LogitsProcessor
from tests.support import judge, tiny

MTP_FAMILIES = (
    "deepseek_v3",
    "deepseek_v32",
    "qwen3_5",
    "qwen3_5_moe",
    "glm4_moe",
    "glm_moe_dsa",
    "qwen3_next",
)
NOISE = 0.1
# With a Qwen3 config, this is all that a DFlash head with dummy weights needs. DSpark adds `markov_rank`.
DFLASH = {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 2,
    "block_size": 8,
    "dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1]},
}


def _cached(name, key, write):
    return tiny.cached(name, [Path(__file__).read_text(), key], write)


def _text_config(values):
    return values.get("text_config", values)


def _prefix(folder):
    return "model.language_model." if "text_config" in tiny.read_config(folder) else "model."


def _quieten(weights):
    """Let each layer add only a little to the residual stream."""
    outputs = ("o_proj", "out_proj", "down_proj")
    return {name: w * NOISE if any(o in name for o in outputs) else w for name, w in weights.items()}


# Checkpoints.


def target(family, real_heads=False, **overrides):
    """A tiny model whose next token can be guessed, with an MTP layer if the family has one."""
    plain = tiny.build(family, real_heads, **overrides)

    def write(folder):
        weights = _quieten(tiny.read_weights(tiny.copy(plain, folder)))
        if family in MTP_FAMILIES:
            weights |= _mtp_weights(folder, weights)
        tiny.write_weights(folder, weights)

    return _cached(f"{family}-target", plain, write)


def _mtp_layer(folder):
    """A model of the same family whose only layer is the MTP layer, so that transformers can run it."""
    values = tiny.read_config(folder)
    text = _text_config(values)
    if "full_attention_interval" in text:
        text["layer_types"] = ["full_attention"]
    else:
        text["first_k_dense_replace"] = 0
    text["num_hidden_layers"] = 1
    norm = f"{_prefix(folder)}norm.weight"
    their_norm = tiny.read_weights(folder)[norm]

    def write(layer):
        tiny.write_model(layer, values, seed=1)
        weights = _quieten(tiny.read_weights(layer))
        tiny.write_weights(layer, weights | {norm: torch.lerp(their_norm, weights[norm], NOISE)})

    return _cached("mtp-layer", [values, their_norm.tolist()], write)


def _mtp_weights(folder, weights):
    values, prefix = tiny.read_config(folder), _prefix(folder)
    family, size = values["model_type"], _text_config(values)["hidden_size"]
    generator = torch.Generator().manual_seed(2)
    embedding_norm, hidden_norm = 1 + torch.randn(2, size, generator=generator) / 8
    mix = NOISE * torch.randn(size, 2 * size, generator=generator) / size**0.5
    mix[:, :size] += torch.diag(1 / embedding_norm)

    source = tiny.read_weights(_mtp_layer(folder))
    first = f"{prefix}layers.0."
    layer = {name.removeprefix(first): w for name, w in source.items() if name.startswith(first)}
    final_norm = source[f"{prefix}norm.weight"]
    if family.startswith("qwen3"):
        added = {f"layers.0.{name}": tensor for name, tensor in layer.items()} | {
            "pre_fc_norm_embedding.weight": embedding_norm - 1,
            "pre_fc_norm_hidden.weight": hidden_norm - 1,
            "fc.weight": mix,
            "norm.weight": final_norm,
        }
        place = "mtp."
    else:
        added = layer | {
            "enorm.weight": embedding_norm,
            "hnorm.weight": hidden_norm,
            "eh_proj.weight": mix,
            "shared_head.norm.weight": final_norm,
            "embed_tokens.weight": weights["model.embed_tokens.weight"].clone(),
            "shared_head.head.weight": weights["lm_head.weight"].clone(),
        }
        place = f"model.layers.{values['num_hidden_layers']}."
    return tiny.published({place + name: w for name, w in added.items()}, family, final_norm.dtype)


def eagle3(target_folder, layer_ids=None, layer_name="midlayer", own_embedding=False):
    """An EAGLE3 head's folder. Without `layer_ids`, the target needs seven layers or more."""
    key = [target_folder, layer_ids, layer_name, own_embedding]
    return _cached("eagle3", key, lambda folder: _write_eagle3(folder, *key))


def _write_eagle3(folder, target_folder, layer_ids, layer_name, own_embedding):
    size, theirs = (
        _text_config(tiny.read_config(target_folder))["hidden_size"],
        tiny.read_weights(target_folder),
    )
    generator = torch.Generator().manual_seed(3)
    vocabulary = torch.randperm(256, generator=generator)[:240].sort().values
    values = tiny.config("llama", hidden_size=size, head_dim=size // 2, rope_theta=500.0) | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(vocabulary),
    }
    if layer_ids:
        values["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": layer_ids, "use_aux_hidden_state": True}
    tiny.write_json(folder / "config.json", values)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=generator) / columns**0.5

    # Each token attends to itself, and its value swaps the hidden state in the residual for its embedding.
    norms = 1 + torch.randn(4, size, generator=generator) / 8
    embedding, hidden = torch.diag(1 / norms[0]), torch.diag(1 / norms[1])
    keys = torch.cat([embedding, hidden], dim=1) * 1.2
    queries = keys.view(2, -1, 2 * size).repeat_interleave(2, dim=0).flatten(0, 1)
    outputs = torch.eye(size).view(size, 2, -1).repeat_interleave(2, dim=1).flatten(1) / 2
    attention = {"q": queries, "k": keys, "v": torch.cat([embedding, -hidden], dim=1), "o": outputs}
    layer = {f"self_attn.{x}_proj": w + NOISE / 2 * matrix(*w.shape) for x, w in attention.items()} | {
        "input_layernorm": norms[0],
        "hidden_norm": norms[1],
        "post_attention_layernorm": norms[2],
        "mlp.gate_proj": matrix(values["intermediate_size"], size),
        "mlp.up_proj": matrix(values["intermediate_size"], size),
        "mlp.down_proj": matrix(size, values["intermediate_size"]) * NOISE,
    }
    prefix = _prefix(target_folder)
    their_norm = theirs[f"{prefix}norm.weight"] + ("qwen3_5" in tiny.read_config(target_folder)["model_type"])
    weights = {f"{layer_name}.{name}": tensor for name, tensor in layer.items()} | {
        "fc": matrix(size, 3 * size),
        "norm": norms[3],
        "lm_head": theirs["lm_head.weight"][vocabulary] * their_norm / norms[3],
    }
    if own_embedding:
        weights["embed_tokens"] = theirs[f"{prefix}embed_tokens.weight"] + NOISE * matrix(
            tiny.VOCAB_SIZE, size
        )
    maps = {
        "d2t": vocabulary - torch.arange(len(vocabulary)),
        "t2d": torch.isin(torch.arange(tiny.VOCAB_SIZE), vocabulary),
    }
    tiny.write_weights(folder, {f"{name}.weight": w.bfloat16() for name, w in weights.items()} | maps)


def block_head(method, target_folder, real_heads=False, **settings):
    """The folder of a DFlash or DSpark head, in SpecForge's format."""
    key = [method, target_folder, real_heads, settings]
    return _cached(method, key, lambda folder: _write_block_head(folder, *key))


def _write_block_head(folder, method, target_folder, real_heads, settings):
    """The layers are random. DSpark's bias follows the target's rule; DFlash is right only by chance."""
    their_config, theirs = tiny.read_config(target_folder), tiny.read_weights(target_folder)
    size, prefix = _text_config(their_config)["hidden_size"], _prefix(target_folder)
    values = tiny.config("qwen3", real_heads, hidden_size=size, rope_theta=500.0) | DFLASH | settings
    generator = torch.Generator().manual_seed(4)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=generator) / columns**0.5

    def norm(width):
        return 1 + torch.randn(width, generator=generator) / 8

    head_dim, width = values["head_dim"], values["intermediate_size"]
    queries, keys = values["num_attention_heads"] * head_dim, values["num_key_value_heads"] * head_dim
    weights = {"fc": matrix(size, 2 * size), "hidden_norm": norm(size), "norm": norm(size)}
    for index in range(values["num_hidden_layers"]):
        layer = {
            "input_layernorm": norm(size),
            "post_attention_layernorm": norm(size),
            "self_attn.q_proj": matrix(queries, size),
            "self_attn.k_proj": matrix(keys, size),
            "self_attn.v_proj": matrix(keys, size),
            "self_attn.o_proj": matrix(size, queries),
            "self_attn.q_norm": 3 * norm(head_dim),  # sharp attention makes the drafts vary
            "self_attn.k_norm": norm(head_dim),
            "mlp.gate_proj": matrix(width, size),
            "mlp.up_proj": matrix(width, size),
            "mlp.down_proj": matrix(size, width) * NOISE,
        }
        weights |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    if method == "dspark":
        values["architectures"] = ["DSparkDraftModel"]
        values["dflash_config"] = values["dflash_config"] | {"markov_rank": size}
        their_norm = theirs[f"{prefix}norm.weight"] + ("qwen3_5" in their_config["model_type"])
        weights["norm"] *= NOISE / 2
        weights |= {
            "markov_head.markov_w1": rms_norm(theirs[f"{prefix}embed_tokens.weight"], their_norm),
            "markov_head.markov_w2": theirs["lm_head.weight"],
            "confidence_head.proj": matrix(1, 2 * size),
        }
    tiny.write_json(folder / "config.json", values)
    tiny.write_weights(folder, {f"{name}.weight": w.bfloat16() for name, w in weights.items()})


# What an engine drafts.


class _Watcher(LogitsProcessor):
    """A logits processor gets a row for the output so far, and one more after each draft."""

    seen = []  # noqa: RUF012

    @classmethod
    def applies_to(cls, params):
        return True

    def apply(self, logits, states, outputs):
        if len(outputs) > 1:
            self.seen.append((list(outputs[0]), list(outputs[-1][len(outputs[0]) :])))
        return logits


def drafts_of(folder, speculative, prompt, **options):
    """For each step of one greedy request: the tokens that it had, and the drafts that followed them."""
    _Watcher.seen.clear()
    with judge.engine(folder, speculative_config=speculative, logits_processors=[_Watcher], **options) as llm:
        judge.generate(llm, [prompt], 24)
    assert _Watcher.seen
    return [(prompt + output, drafts) for output, drafts in _Watcher.seen]


# The heads' definitions.


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight


class Head:
    def __init__(self, target_folder):
        self.target = tiny.reference(target_folder)
        self.embedding = self.target.get_input_embeddings().weight
        self.vocabulary = torch.arange(tiny.VOCAB_SIZE)  # the target's id for each of the head's logits

    def draft(self, token_ids, num_drafts):
        """The drafts that follow `token_ids`, and their logits [drafts, the head's vocabulary]."""
        hidden, following, rows = self.features(torch.tensor([token_ids[:-1]])), list(token_ids[1:]), []
        for _ in range(num_drafts):
            carried, logits = self.forward(self.embedding[following], hidden)
            hidden = torch.cat([hidden, carried[-1:]])
            following.append(int(self.vocabulary[logits[-1].argmax()]))
            rows.append(logits[-1])
        return following[-num_drafts:], torch.stack(rows)


class Mtp(Head):
    """All families read, and carry on, hidden states from after the final norm."""

    def __init__(self, folder):
        super().__init__(folder)
        weights = {name: tensor.float() for name, tensor in tiny.read_weights(folder).items()}
        self.layer = tiny.reference(_mtp_layer(folder)).get_decoder()
        if "mtp.fc.weight" in weights:
            self.mix = weights["mtp.fc.weight"]
            self.norms = [1 + weights[f"mtp.pre_fc_norm_{x}.weight"] for x in ("embedding", "hidden")]
        else:
            place = f"model.layers.{self.target.config.num_hidden_layers}"
            self.mix = weights[f"{place}.eh_proj.weight"]
            self.norms = [weights[f"{place}.{x}norm.weight"] for x in "eh"]

    def features(self, ids):
        return self.target.get_decoder()(ids, use_cache=False).last_hidden_state[0]

    def forward(self, embeddings, hidden):
        both = torch.cat([rms_norm(embeddings, self.norms[0]), rms_norm(hidden, self.norms[1])], dim=-1)
        hidden = self.layer(inputs_embeds=F.linear(both, self.mix)[None], use_cache=False).last_hidden_state[
            0
        ]
        return hidden, self.target.lm_head(hidden)


class Eagle3(Head):
    """Reads the inputs of three of the target's layers, and carries on its own state unnormalised."""

    def __init__(self, target_folder, folder):
        super().__init__(target_folder)
        self.config, weights = tiny.read_config(folder), tiny.read_weights(folder)
        self.vocabulary = torch.arange(len(weights["d2t"])) + weights["d2t"]
        self.weights = {name.split(".")[-2]: w.float() for name, w in weights.items() if "." in name}
        self.embedding = self.weights.get("embed_tokens", self.embedding)
        depth = self.target.config.get_text_config().num_hidden_layers
        outputs_of = self.config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids")
        self.inputs_of = [layer + 1 for layer in outputs_of] if outputs_of else [2, depth // 2, depth - 3]

    def features(self, ids):
        inputs = self.target(ids, use_cache=False, output_hidden_states=True).hidden_states
        assert max(self.inputs_of) < len(inputs) - 1  # the last one has been through the final norm
        states = [inputs[layer][0] for layer in self.inputs_of]
        if self.config.get("fc_norm"):
            states = [self.norm(str(index), state) for index, state in enumerate(states)]
        joined = torch.cat(states, dim=-1)
        return self.linear(
            "fc", self.norm("input_norm", joined) if self.config.get("norm_before_fc") else joined
        )

    def forward(self, embeddings, hidden):
        both = torch.cat([self.norm("input_layernorm", embeddings), self.norm("hidden_norm", hidden)], dim=-1)
        shape = len(both), -1, self.config["head_dim"]
        q, k, v = (self.linear(f"{x}_proj", both).view(shape).transpose(0, 1) for x in "qkv")
        attended = F.scaled_dot_product_attention(
            self.rope(q), self.rope(k), v, is_causal=True, enable_gqa=True
        )
        if self.config.get("norm_before_residual"):
            hidden = self.norm("hidden_norm", hidden)
        hidden = hidden + self.linear("o_proj", attended.transpose(0, 1).flatten(1))
        x = self.norm("post_attention_layernorm", hidden)
        hidden = hidden + self.linear(
            "down_proj", F.silu(self.linear("gate_proj", x)) * self.linear("up_proj", x)
        )
        normed = self.norm("norm", hidden)
        return normed if self.config.get("norm_output") else hidden, self.linear("lm_head", normed)

    def linear(self, name, x):
        return F.linear(x, self.weights[name])

    def norm(self, name, x):
        return rms_norm(x, self.weights[name])

    def rope(self, x):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[1])[:, None] * self.config["rope_theta"] ** (-torch.arange(half) / half)
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)


class BlockHead(Head):
    """Qwen3 layers over the newest token and masks, which also attend to the target's projected states."""

    def __init__(self, target_folder, folder):
        super().__init__(target_folder)
        self.config = tiny.read_config(folder)
        self.weights = {
            name.removesuffix(".weight"): w.float() for name, w in tiny.read_weights(folder).items()
        }
        self.is_dspark = "markov_head.markov_w1" in self.weights

    linear, norm, rope = Eagle3.linear, Eagle3.norm, Eagle3.rope

    def draft(self, token_ids, num_drafts):
        """The logits are those before DSpark's bias."""
        settings = self.config["dflash_config"]
        inputs = self.target(torch.tensor([token_ids[:-1]]), use_cache=False, output_hidden_states=True)
        assert max(settings["target_layer_ids"]) + 2 < len(inputs.hidden_states)  # before the final norm
        states = torch.cat([inputs.hidden_states[i + 1][0] for i in settings["target_layer_ids"]], dim=-1)
        context = self.norm("hidden_norm", self.linear("fc", states))

        num_masks = num_drafts - self.config.get("sample_from_anchor", self.is_dspark)
        x = self.embedding[token_ids[-1:] + [settings["mask_token_id"]] * num_masks]
        for index in range(self.config["num_hidden_layers"]):
            x = self.layer(index, context, x)
        logits = self.target.lm_head(self.norm("norm", x))[-num_drafts:]

        tokens = token_ids[-1:]
        for row in logits:
            if self.is_dspark:
                row = row + self.linear(
                    "markov_head.markov_w2", self.weights["markov_head.markov_w1"][tokens[-1]]
                )
            tokens.append(int(row.argmax()))
        return tokens[1:], logits

    def layer(self, index, context, x):
        at = f"layers.{index}."
        both = torch.cat([context, self.norm(at + "input_layernorm", x)])
        shape = len(both), -1, self.config["head_dim"]
        q, k, v = (self.linear(f"{at}self_attn.{x}_proj", both).view(shape).transpose(0, 1) for x in "qkv")
        q, k = (
            self.rope(self.norm(at + "self_attn.q_norm", q)),
            self.rope(self.norm(at + "self_attn.k_norm", k)),
        )
        visible = torch.ones(len(both), len(both), dtype=torch.bool)
        if self.config.get("layer_types", {index: None})[index] == "sliding_attention":
            visible = visible.tril().triu(1 - self.config["sliding_window"])
        attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)[:, len(context) :]
        x = x + self.linear(at + "self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        normed = self.norm(at + "post_attention_layernorm", x)
        gate = F.silu(self.linear(at + "mlp.gate_proj", normed))
        return x + self.linear(at + "mlp.down_proj", gate * self.linear(at + "mlp.up_proj", normed))
