"""An LLM inference engine for an Ascend NPU in one file. It runs Llama and Qwen3.

The *host* (a CPU) runs this Python. It queues *kernels* for the *card* (the NPU), and does not wait for
them. The engine works in *steps*. A step runs the model on some tokens of several requests, as one flat
batch. A request whose tokens are then all computed gets a new, sampled token. Start at `Engine.step`.
Each part names the module of nano_npu that holds its full version.

A step has T tokens of B requests. The model has hidden size H, and N heads of size D.
"""

import hashlib
import json
import math
import sys
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

if find_spec("torch_npu"):
    import torch_npu as ops

    runtime, DEVICE, DTYPE = torch.npu, "npu", torch.bfloat16
else:  # the same operators and graphs, on a CPU
    from nano_npu import cpu as ops

    runtime, DEVICE, DTYPE = ops, "cpu", torch.float32

BLOCK_SIZE = 128  # tokens in one block of the KV cache; a card takes no other size
SCRATCH = 0  # the block that padding rows write to; no request gets it


# ---- A request (request.py)
@dataclass(eq=False)
class Request:
    tokens: list[int]  # the prompt, and then the output so far
    max_len: int  # it ends at this length, or at an end-of-sequence token
    temperature: float = 0.0  # 0 always takes the most likely token
    num_computed: int = 0  # how many of the tokens have their keys and values (KV) in the cache
    blocks: list[int] = field(default_factory=list)  # where that KV is, in order
    hashes: list[bytes] = field(default_factory=list)  # one for each full block of tokens

    def block_hash(self, index):
        """Return a hash of all the tokens up to the end of block `index`."""
        while len(self.hashes) <= index:
            start = len(self.hashes) * BLOCK_SIZE
            content = (self.hashes[-1:], self.tokens[start : start + BLOCK_SIZE])
            self.hashes.append(hashlib.sha256(repr(content).encode()).digest())
        return self.hashes[index]


# ---- The paged KV cache and the prefix cache (kv_cache.py)
class KVCache:
    """Lends blocks to requests. It handles only their numbers; the tensors are in `Layer`.

    A full block is *published* under its hash. A later request that begins with the same tokens
    shares that block. A free block stays published until it is taken for something else.
    """

    def __init__(self, num_blocks):
        self.free = OrderedDict.fromkeys(range(SCRATCH + 1, num_blocks + 1))  # the oldest is first
        self.refs = dict.fromkeys(self.free, 0)  # how many requests use each block
        self.by_hash = {}
        self.hash_of = {}

    def admit(self, request):
        """Give a new request blocks for all its tokens. Return False if too few are free."""
        hit = []
        # The last token is always computed again, because its logits are needed.
        for index in range((len(request.tokens) - 1) // BLOCK_SIZE):
            if request.block_hash(index) not in self.by_hash:
                break
            hit.append(self.by_hash[request.block_hash(index)])
        num_in_use = sum(block not in self.free for block in hit)  # every other block comes out of `free`
        if math.ceil(len(request.tokens) / BLOCK_SIZE) - num_in_use > len(self.free):
            return False
        for block in hit:
            self.free.pop(block, None)
            self.refs[block] += 1
        request.blocks = hit
        request.num_computed = len(hit) * BLOCK_SIZE
        return self.grow(request)

    def grow(self, request):
        """Make room for all of a request's tokens. Return False if no block is free."""
        while len(request.blocks) * BLOCK_SIZE < len(request.tokens):
            if not self.free:
                return False
            block, _ = self.free.popitem(last=False)
            if block in self.hash_of:  # evict it from the prefix cache
                del self.by_hash[self.hash_of.pop(block)]
            self.refs[block] = 1
            request.blocks.append(block)
        return True

    def publish(self, request, start):
        """Publish the blocks that a step has filled. The step began at position `start`."""
        for index in range(start // BLOCK_SIZE, request.num_computed // BLOCK_SIZE):
            if request.block_hash(index) not in self.by_hash:
                self.by_hash[request.block_hash(index)] = request.blocks[index]
                self.hash_of[request.blocks[index]] = request.block_hash(index)

    def release(self, request):
        for block in reversed(request.blocks):  # last ones first: they are useless without the earlier ones
            self.refs[block] -= 1
            if self.refs[block] == 0:
                self.free[block] = None
        request.blocks = []


# ---- Continuous batching (scheduler.py)
class Scheduler:
    """Chooses each step's *chunks*. A chunk is (request, start, end): the positions to compute.

    A new request has many tokens to compute: that is its *prefill*. After that it has one in each
    step, the token that was just sampled: that is a *decode*. The scheduler treats both alike.
    """

    def __init__(self, num_blocks, max_num_seqs, max_num_tokens):
        self.cache = KVCache(num_blocks)
        self.max_num_seqs = max_num_seqs
        self.max_num_tokens = max_num_tokens
        self.waiting = deque()
        self.running = []  # the oldest is first

    def schedule(self):
        # A running request may need a new block. If none is free, *preempt* the newest request, which
        # may be this one. It keeps its tokens, but loses its blocks and must wait for a new prefill.
        for request in list(self.running):
            while request in self.running and not self.cache.grow(request):
                newest = self.running.pop()
                self.cache.release(newest)
                self.waiting.appendleft(newest)

        # Waiting requests start in order, while the step and the cache have room.
        num_tokens = sum(len(request.tokens) - request.num_computed for request in self.running)
        while self.waiting and len(self.running) < self.max_num_seqs:
            if num_tokens >= self.max_num_tokens or not self.cache.admit(self.waiting[0]):
                break
            request = self.waiting.popleft()
            self.running.append(request)
            num_tokens += len(request.tokens) - request.num_computed

        # Spend the step's budget of tokens. A long prompt takes several steps (chunked prefill).
        chunks = []
        budget = self.max_num_tokens
        for request in self.running:
            start = request.num_computed
            end = min(len(request.tokens), start + budget)
            if end > start:
                chunks.append((request, start, end))
                budget -= end - start
        return chunks

    def commit(self, chunks, sampled, eos_token_ids):
        """Apply a step's result. `sampled` has a token for each chunk."""
        for (request, start, end), token in zip(chunks, sampled, strict=True):
            request.num_computed = end
            self.cache.publish(request, start)
            if end < len(request.tokens):  # the prompt goes on, so this sample is not used
                continue
            request.tokens.append(token)
            if token in eos_token_ids or len(request.tokens) >= request.max_len:
                self.running.remove(request)
                self.cache.release(request)


# ---- From chunks to tensors (plan.py and batch.py)
class Batch:
    """The chunks' tokens, one request after another, with no padding between them."""

    def __init__(self, chunks, table_width):
        token_ids, positions, slots, table = [], [], [], []
        # Ascend's attention takes these two as Python lists on the host, and not as tensors.
        self.query_ends = []  # [B] the row at which each request's tokens end
        self.kv_lens = []  # [B] each request's length, with this step's tokens
        for request, start, end in chunks:
            token_ids += request.tokens[start:end]
            positions += range(start, end)
            for position in range(start, end):  # a token's *slot* is its row in the KV cache
                index, offset = divmod(position, BLOCK_SIZE)
                slots.append([request.blocks[index] * BLOCK_SIZE + offset])  # the operator wants [T, 1]
            table.append(request.blocks + [SCRATCH] * (table_width - len(request.blocks)))
            self.query_ends.append(len(token_ids))
            self.kv_lens.append(end)
        lists = (token_ids, positions, slots, table)
        self.tensors = [torch.tensor(values, dtype=torch.int32).to(DEVICE) for values in lists]
        self.token_ids, self.positions, self.slot_mapping, self.block_table = self.tensors


# ---- The model (models/llama.py and attention.py)
class Layer:
    def __init__(self, weights, config, num_blocks):
        self.weights = weights
        self.eps = config["rms_norm_eps"]
        self.head_dim = config["head_dim"]
        kv_heads = len(weights["self_attn.k_proj"]) // self.head_dim
        shape = (num_blocks + 1, BLOCK_SIZE, kv_heads, self.head_dim)
        self.keys = torch.zeros(shape, dtype=DTYPE, device=DEVICE)
        self.values = torch.zeros(shape, dtype=DTYPE, device=DEVICE)
        self.gate_up = torch.cat([weights.pop("mlp.gate_proj"), weights.pop("mlp.up_proj")])

    def __call__(self, x, residual, batch, cos, sin, mask):
        """The hidden state [T, H] is `x + residual`. One operator adds the two and normalises the sum."""
        x, _, residual = ops.npu_add_rms_norm(x, residual, self.weights["input_layernorm"], self.eps)
        x = self.attention(x, batch, cos, sin, mask)  # only this needs to know which rows are whose
        x, _, residual = ops.npu_add_rms_norm(x, residual, self.weights["post_attention_layernorm"], self.eps)
        x = ops.npu_swiglu(F.linear(x, self.gate_up))
        return F.linear(x, self.weights["mlp.down_proj"]), residual

    def attention(self, x, batch, cos, sin, mask):
        q, k, v = (
            F.linear(x, self.weights[f"self_attn.{name}_proj"]).view(len(x), -1, self.head_dim)
            for name in "qkv"
        )
        if "self_attn.q_norm" in self.weights:  # this is all that Qwen3 adds to Llama
            q = ops.npu_rms_norm(q, self.weights["self_attn.q_norm"], self.eps)[0]
            k = ops.npu_rms_norm(k, self.weights["self_attn.k_norm"], self.eps)[0]
        q = ops.npu_rotary_mul(q[None], cos, sin)[0]
        k = ops.npu_rotary_mul(k[None], cos, sin)[0]

        # Write the new keys and values to their slots. Attention then reads only from the cache.
        ops.npu_scatter_nd_update_(self.keys.flatten(0, 1), batch.slot_mapping, k)
        ops.npu_scatter_nd_update_(self.values.flatten(0, 1), batch.slot_mapping, v)
        # One call serves all requests. Request i has the rows up to query_ends[i], and they
        # attend to the first kv_lens[i] keys in the blocks block_table[i].
        out, _ = ops.npu_fused_infer_attention_score(
            q,
            self.keys.flatten(2),
            self.values.flatten(2),
            input_layout="TND",  # q is [T, N, D]
            num_heads=q.shape[1],
            num_key_value_heads=k.shape[1],
            scale=self.head_dim**-0.5,
            actual_seq_lengths=batch.query_ends,
            actual_seq_lengths_kv=batch.kv_lens,
            block_table=batch.block_table,
            block_size=BLOCK_SIZE,
            sparse_mode=3,  # causal, where a request's last query sees its last key
            atten_mask=mask,
        )
        return F.linear(out.flatten(1), self.weights["self_attn.o_proj"])


class Model:
    def __init__(self, folder, config, num_blocks):
        weights = {}
        for path in folder.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                weights[name.removesuffix(".weight")] = tensor.to(DEVICE, DTYPE)
        is_plain = not any(name.endswith(("bias", "scale", "scale_inv", "scales")) for name in weights)
        if config["model_type"] not in ("llama", "qwen3") or not is_plain:
            raise ValueError("this file runs only Llama and Qwen3, unquantised and without biases")
        config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
        self.eps = config["rms_norm_eps"]
        self.embed = weights["model.embed_tokens"]
        self.lm_head = self.embed if config.get("tie_word_embeddings") else weights["lm_head"]
        self.final_norm = weights["model.norm"]
        self.layers = []
        for index in range(config["num_hidden_layers"]):
            prefix = f"model.layers.{index}."
            names = [name for name in weights if name.startswith(prefix)]
            own = {name.removeprefix(prefix): weights.pop(name) for name in names}
            self.layers.append(Layer(own, config, num_blocks))
        self.frequencies = rope_frequencies(config).repeat(2).to(DEVICE)
        # A causal mask is the same all along its diagonal, so the operator reuses this for any length.
        self.mask = torch.ones(2048, 2048, dtype=torch.int8).triu(1).to(DEVICE)

    def __call__(self, batch):
        """Return the hidden states [T, H]."""
        angles = (batch.positions[:, None] * self.frequencies)[None, :, None]  # [1, T, 1, D]
        cos, sin = angles.cos().to(DTYPE), angles.sin().to(DTYPE)
        x = F.embedding(batch.token_ids, self.embed)
        residual = torch.zeros_like(x)
        for layer in self.layers:
            x, residual = layer(x, residual, batch, cos, sin, self.mask)
        return ops.npu_add_rms_norm(x, residual, self.final_norm, self.eps)[0]


def rope_frequencies(config):
    rope = config | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    exponents = torch.arange(0, config["head_dim"], 2) / config["head_dim"]
    frequencies = 1 / rope.get("rope_theta", 10000.0) ** exponents
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind != "llama3":
        raise ValueError(f"this file does not have the rope scaling {kind!r}")
    # Llama 3 slows the frequencies that make few turns in its trained context, to reach a longer one.
    turns = frequencies * rope["original_max_position_embeddings"] / math.tau
    high, low = rope["high_freq_factor"], rope["low_freq_factor"]
    return frequencies.lerp(frequencies / rope["factor"], ((high - turns) / (high - low)).clamp(0, 1))


# ---- Graphs (graph_runner.py)
class FullGraph:
    """The model's kernel launches for a decode of `size` requests, recorded once.

    Python takes longer to launch a small kernel than the card takes to run it. A *replay* launches
    them all with one call. It reads the same tensors as the recording did, so we refill those.
    """

    def __init__(self, model, size, table_width):
        self.size = size
        self.table_width = table_width
        self.padding = (Request([0], max_len=1, blocks=[SCRATCH]), 0, 1)
        self.batch = Batch([self.padding] * size, table_width)
        model(self.batch)  # kernels set themselves up on first use, which cannot be recorded
        self.graph = runtime.NPUGraph()
        with runtime.graph(self.graph, auto_dispatch_capture=True):  # the flag allows `update`
            self.hidden = model(self.batch)

    def replay(self, chunks):
        batch = Batch(chunks + [self.padding] * (self.size - len(chunks)), self.table_width)
        for recorded, new in zip(self.batch.tensors, batch.tensors, strict=True):
            recorded.copy_(new)
        # `kv_lens` is a host list, so the graph recorded its values, and they grow in every step.
        # (`query_ends` is 1, 2, 3, ... in every decode.) `update` gives the new values to each attention
        # call in turn. `replay` returns at once, and the card pauses before each attention call until it
        # is updated. So with `replay` first, the card runs early layers while the host updates late ones.
        runtime.synchronize()  # an update changes the graph, so no earlier replay may still be running
        self.graph.replay()
        self.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": batch.kv_lens}])
        return self.hidden


# ---- Sampling (sampler.py)
def sample(logits, temperatures):
    """Draw a token for each row. The argmax of logits / t + Gumbel noise is a sample from their
    softmax. Multiplying both by t changes no argmax, and makes t = 0 greedy."""
    noise = -(-torch.rand_like(logits).clamp(1e-9, 1 - 1e-7).log()).log()
    return (logits + noise * torch.tensor(temperatures).to(DEVICE)[:, None]).argmax(1).tolist()


# ---- The loop (engine.py and runner.py)
class Engine:
    @torch.inference_mode()
    def __init__(self, folder, num_blocks=64, max_num_seqs=8, max_num_tokens=512):
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        eos = config.get("eos_token_id")
        self.eos_token_ids = eos if isinstance(eos, list) else [eos]
        self.max_model_len = min(config["max_position_embeddings"], num_blocks * BLOCK_SIZE)
        self.table_width = math.ceil(self.max_model_len / BLOCK_SIZE)
        self.model = Model(folder, config, num_blocks)
        self.scheduler = Scheduler(num_blocks, max_num_seqs, max_num_tokens)
        sizes = sorted({1, math.ceil(max_num_seqs / 2), max_num_seqs})
        self.graphs = [FullGraph(self.model, size, self.table_width) for size in sizes]

    @torch.inference_mode()
    def step(self):
        chunks = self.scheduler.schedule()
        if all(end - start == 1 for _, start, end in chunks):  # a decode: the smallest graph that fits
            graph = next(graph for graph in self.graphs if graph.size >= len(chunks))
            hidden = graph.replay(chunks)[: len(chunks)]
        else:  # with a prefill the kernels are large, so the launches matter little
            batch = Batch(chunks, self.table_width)
            last_rows = torch.tensor(batch.query_ends).to(DEVICE) - 1
            hidden = self.model(batch).index_select(0, last_rows)
        logits = F.linear(hidden, self.model.lm_head).float()
        sampled = sample(logits, [float(request.temperature) for request, _, _ in chunks])
        self.scheduler.commit(chunks, sampled, self.eos_token_ids)

    def generate(self, prompts, max_tokens, temperature=0.0):
        """Continue each list of token ids, and return the new tokens."""
        requests = [Request(list(prompt), len(prompt) + max_tokens, temperature) for prompt in prompts]
        if not all(0 < len(request.tokens) < request.max_len <= self.max_model_len for request in requests):
            raise ValueError(f"a prompt and its output each need a token, and {self.max_model_len} at most")
        if temperature < 0 or not all(0 <= token < len(self.model.embed) for ids in prompts for token in ids):
            raise ValueError("the temperature is negative, or a token id is outside the vocabulary")
        self.scheduler.waiting += requests
        while self.scheduler.waiting or self.scheduler.running:
            self.step()
        return [request.tokens[len(prompt) :] for request, prompt in zip(requests, prompts, strict=True)]


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    if not Path(model).is_dir():
        model = snapshot_download(
            model, allow_patterns=["config.json", "tokenizer.json", "model*safetensors"]
        )
    tokenizer = Tokenizer.from_file(str(Path(model, "tokenizer.json")))
    questions = ["What is the capital of France?", "What colour is grass?", "Name three animals."]
    chat = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"  # for Meta's Llama, change it
    prompts = [tokenizer.encode(chat.format(question)).ids for question in questions]
    for question, reply in zip(questions, Engine(Path(model)).generate(prompts, 24), strict=True):
        print(f"{question}\n    {tokenizer.decode(reply)}")


if __name__ == "__main__":
    main(*sys.argv[1:])  # another model's folder or hub name may be given
