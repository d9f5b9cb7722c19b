"""The null device itself: what it counts, what it computes and which mistakes it shows."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import null_values
import pytest
import torch
import torch_npu
from null_device import count_calls

HEADS, DIM, BLOCK = 2, 64, 128
HIDDEN = HEADS * DIM
LAUNCHER = [sys.executable, Path(null_values.__file__).with_name("run.py")]


class Layer:
    """A decode step for one request: write the cache, attend, feed forward."""

    def __init__(self, device):
        weight = torch.randn(HIDDEN, 2 * HIDDEN, generator=torch.Generator().manual_seed(0)) / 8
        self.weight = weight.bfloat16().to(device)
        self.cache = torch.zeros(2, BLOCK, HIDDEN, dtype=torch.bfloat16, device=device)
        self.table = torch.tensor([[1]], dtype=torch.int32, device=device)
        self.x = torch.zeros(1, HIDDEN, dtype=torch.bfloat16, device=device)
        self.slot = torch.zeros(1, 1, dtype=torch.int32, device=device)

    def load(self, length):
        self.x.copy_(torch.randn(1, HIDDEN, generator=torch.Generator().manual_seed(length)).bfloat16() / 4)
        self.slot.fill_(BLOCK + length - 1)

    def step(self, length):
        torch_npu.npu_scatter_nd_update_(self.cache.view(-1, HIDDEN), self.slot, self.x)
        attended, _ = torch_npu.npu_fused_infer_attention_score(
            self.x.view(1, HEADS, DIM),
            self.cache,
            self.cache,
            block_table=self.table,
            block_size=BLOCK,
            input_layout="TND",
            num_heads=HEADS,
            scale=DIM**-0.5,
            actual_seq_lengths=[1],
            actual_seq_lengths_kv=[length],
        )
        return torch_npu.npu_swiglu(attended.view(1, HIDDEN) @ self.weight)

    def capture(self):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph, auto_dispatch_capture=True):
            output = self.step(1)
        return graph, output


def three_eager_steps(device):
    layer = Layer(device)
    for length in (1, 2, 3):
        layer.load(length)
        output = layer.step(length)
    return output.cpu()


def three_replays(launch, key="actual_seq_lengths_kv"):
    with torch.inference_mode():
        layer = Layer("npu")
        graph, output = layer.capture()
        for length in (1, 2, 3):
            layer.load(length)
            launch(graph, [{key: [length]}])
        return output.cpu()


def replay_first(graph, update):
    graph.replay()
    graph.update(update)


def update_first(graph, update):
    graph.update(update)
    graph.replay()


def update_in_a_thread(graph, update):
    thread = threading.Thread(target=graph.update, args=[update])
    thread.start()
    graph.replay()
    thread.join()


def test_copies_are_real():
    assert torch.arange(4).to("npu").tolist() == [0, 1, 2, 3]


def test_memory_is_free_but_limited():
    cache = torch.zeros(40 << 30, dtype=torch.int8, device="npu")
    assert torch.npu.mem_get_info()[0] < 25 << 30
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty_like(cache)
    del cache
    torch.npu.empty_cache()


def test_counts():
    layer = Layer("npu")
    with count_calls() as calls:
        layer.step(1).argmax().item()
    assert (calls.launches, calls.syncs, calls["copy_to_host"]) == (5, 1, 1)


def test_a_graph_launches_only_what_it_updates():
    layer = Layer("npu")
    graph, _ = layer.capture()
    with count_calls() as calls:
        replay_first(graph, [{"actual_seq_lengths_kv": [2]}])
    assert (calls.launches, calls.replays, calls.syncs) == (1, 1, 0)


def test_a_sync_during_capture_fails():
    x = torch.zeros(1, device="npu")
    with pytest.raises(RuntimeError, match="during graph capture"), torch.npu.graph(torch.npu.NPUGraph()):
        x.item()


def test_eager_values(values):
    assert torch.equal(three_eager_steps("npu"), three_eager_steps("cpu"))


@pytest.mark.parametrize("launch", [replay_first, update_first, update_in_a_thread])
def test_replayed_values(values, launch):
    assert torch.equal(three_replays(launch), three_eager_steps("cpu"))


def test_a_wrong_update_key_shows_in_the_values(values):  # torch_npu itself ignores the key
    stale = three_replays(replay_first, key="actual_seq_kvlen")
    assert not torch.allclose(stale, three_eager_steps("cpu"), atol=0.01)


def test_a_replay_without_update_fails(values):
    with pytest.raises(RuntimeError, match=r"waiting for NPUGraph\.update"):
        three_replays(lambda graph, _: graph.replay())


def test_computing_nests(values):
    x = torch.ones(1, device="npu")
    with null_values.computing():
        x += 1
    assert (x + 1).item() == 3


def test_a_generator_repeats_and_advances(values):
    def draws(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        return [torch.empty(1, device="npu").exponential_(generator=generator).item() for _ in range(2)]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 4


def test_operators_of_the_autograd_layer(values):
    ids = torch.tensor([1, 0], device="npu")
    assert torch.nn.functional.one_hot(ids, 2).tolist() == [[0, 1], [1, 0]]
    assert (ids * 0).bfloat16().softmax(0, dtype=torch.float32).tolist() == [0.5, 0.5]


def test_weights_keep_their_values(values):
    torch.npu.config.allow_internal_format = True
    weight = torch.randint(-8, 8, (16, 64), dtype=torch.int8)
    for cast in (torch_npu.npu_format_cast, torch_npu.npu_format_cast_):
        tiled = cast(weight.to("npu"), 29)
        assert int(torch_npu.get_npu_format(tiled)) == 29
        assert torch.equal(tiled.cpu(), weight)
    packed = torch_npu.npu_convert_weight_to_int4pack(weight.int().to("npu")).cpu()
    assert torch.equal(packed.view(torch.int8), weight[:, ::2] & 15 | weight[:, 1::2] << 4)
    torch.npu.config.allow_internal_format = False


def test_a_kernel_must_match_the_real_output_shapes(values, monkeypatch):
    monkeypatch.setitem(null_values.KERNELS, "npu_swiglu", lambda x: x)
    with pytest.raises(RuntimeError, match="torch_npu allocates"):
        torch_npu.npu_swiglu(torch.ones(4, 8, dtype=torch.bfloat16, device="npu"))


RANK = """
import sys
assert "torch" not in sys.modules
import torch, torch_npu, torch.distributed as dist
from null_device import count_calls

rank = int(sys.argv[1])
torch.npu.set_device(rank)
dist.init_process_group("cpu:gloo,npu:hccl", f"file://{sys.argv[2]}", rank=rank, world_size=2)
x = torch.tensor([rank + 1.0], device="npu")
with count_calls() as calls:
    dist.all_reduce(x)
assert (calls.collectives, x.item()) == (1, 3), calls
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    dist.all_reduce(x)
graph.replay()
assert x.item() == 6
stacked = torch.empty(2, 1, device="npu")
dist.all_gather_single(stacked, x + rank)
dist.reduce_scatter_single(x, stacked)
assert (stacked.tolist(), x.item()) == ([[6], [7]], 12 + 2 * rank)
dist.destroy_process_group()
"""


def test_the_values_switch_reaches_two_ranks(tmp_path):
    env = dict(os.environ, NULL_NPU_COUNT="2", GLOO_SOCKET_IFNAME="lo")
    ranks = [  # one imports torch_npu itself, the other through torch's autoload
        subprocess.Popen(
            [*LAUNCHER, "--values", "--", sys.executable, "-c", RANK, rank, tmp_path / "store"],
            env=env | {"TORCH_DEVICE_BACKEND_AUTOLOAD": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
