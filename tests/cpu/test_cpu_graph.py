"""The CPU's graph: it replays what eager computes, and raises where a card would hang or race."""

import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest
import torch
from torch.testing import assert_close

from nano_npu import cpu, operators
from nano_npu.cpu import native
from nano_npu.cpu.recording import NativeCalls


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


class Model:
    """Layers of one head of 8. No kernel takes float64, so that is recorded as Python calls."""

    def __init__(self, dtype=torch.float32, layers=2):
        self.x, self.gamma = torch.randn(2, 8).to(dtype), torch.ones(8, dtype=dtype)
        self.weights = [cpu.pack(torch.randn(8, 8).bfloat16(), "linear") for _ in range(layers)]
        self.cache, self.table = torch.randn(4, 4, 8).to(dtype), torch.arange(4, dtype=torch.int32).view(2, 2)

    def attend(self, x, lengths):
        paging = {"block_table": self.table, "block_size": 4, "input_layout": "TND"}
        lengths = {"actual_seq_lengths": [1, 2], "actual_seq_lengths_kv": lengths}
        return cpu.npu_fused_infer_attention_score(x[:, None], self.cache, self.cache, **paging, **lengths)[
            0
        ][:, 0]

    def forward(self, lengths, attend=None):
        x = residual = self.x
        for layer, weight in enumerate(self.weights):
            x, _, residual = cpu.npu_add_rms_norm(x, residual, self.gamma)
            x = (attend or self.attend)(cpu.linear(x, weight), lengths[layer % len(lengths)])
        return x

    def capture(self, pool=None, auto=True):
        graph = cpu.NPUGraph()
        with cpu.graph(graph, pool=pool, auto_dispatch_capture=auto):
            out = self.forward([[1, 1]])
        return graph, out


def step(graph, *lengths, key="actual_seq_lengths_kv"):
    cpu.synchronize()
    graph.replay()
    graph.update(cpu_update_input=[{key: values} for values in lengths])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_replay_follows_buffers_and_updates(dtype):
    model = Model(dtype)
    graph, out = model.capture()
    for lengths in ([[8, 3]], [[2, 5], [7, 1]]):
        model.x.normal_()
        model.table.copy_(model.table.flip(0))
        step(graph, *lengths)
        assert torch.equal(out, model.forward(lengths))
    step(graph, [4, 4], key="actual_seq_kvlen")  # the other front end's name: the last values stay
    assert torch.equal(out, model.forward(lengths))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_host_arguments_are_frozen_without_auto_dispatch(dtype):
    model, lengths, graph = Model(dtype), [3, 4], cpu.NPUGraph()
    with cpu.graph(graph):
        out = model.forward([lengths])
    lengths[0] = 8
    model.x.normal_()
    graph.replay()
    assert torch.equal(out, model.forward([[3, 4]]))
    with pytest.raises(RuntimeError, match="auto_dispatch_capture"):
        graph.update([{}])


def test_torch_operators_views_and_writes():
    def compute(x, total):
        y = (
            x.T.reshape(-1).to(torch.float32).view(3, 2).T * 2
        )  # a copy, a cast that is none, a permuted result
        y[0] = 1
        constant = torch.tensor([1.0, 2.0, 3.0]).add_(y[1])
        values, order = cpu.npu_swiglu(torch.cat((y, y + constant), 1)).topk(2)
        total += values.sum()
        y.t_()
        return torch.zeros(2, 3).scatter_add_(1, order, values), y.view(-1)[order]

    x, total, graph = torch.randn(2, 3), torch.zeros(()), cpu.NPUGraph()
    with cpu.graph(graph):
        out = compute(x, total)
    for _ in range(2):
        expected_total = total.clone()
        expected = compute(x.normal_(), expected_total)
        graph.replay()
        assert_close((out, total), (expected, expected_total))


def is_all_in_c(graph):
    return all(isinstance(entry, NativeCalls) for entry in graph._recording.entries)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("copy", "in_c"),
    [
        (lambda x: x[:, 1:3].contiguous(), True),
        (lambda x: x[:, 0, 2:].contiguous(), True),
        (lambda x: x[None].transpose(1, 2).contiguous(), True),
        (lambda x: x.to(torch.float32), True),
        (lambda x: x[:, 1].to(torch.bfloat16), True),
        (lambda x: x.transpose(0, 1).to(torch.float16), True),
        (lambda x: x.mT.contiguous(), False),  # C needs a dense last axis
        (lambda x: x.view(3, 2, 2, 5)[:, :1].contiguous(), False),
        (lambda x: x[None].contiguous(memory_format=torch.channels_last), False),
        (lambda x: x[:, :, ::2].to(torch.float64), False),
        (lambda x: x.to(torch.int32), False),
        (lambda x: x.to(x.dtype, copy=True), False),
    ],
)
def test_copies_replay_in_c_where_it_can_read_them(dtype, copy, in_c):
    x, graph = torch.zeros(3, 4, 5, dtype=dtype), cpu.NPUGraph()
    with cpu.graph(graph):
        out = copy(x)
    assert is_all_in_c(graph) == in_c
    for _ in range(2):
        expected = copy(x.normal_(std=9))
        graph.replay()
        assert_close(out, expected, atol=0, rtol=0)


@pytest.mark.parametrize("group_size", [0, 32])
def test_an_exact_matmul_replays_both_of_its_products(group_size):
    name = "npu_weight_quant_batchmatmul"
    x, weight = torch.zeros(3, 64), torch.randint(-128, 128, (64, 24), dtype=torch.int8)
    scale, offset = torch.rand(2, *([2, 24] if group_size else [24])) / 999
    rest = (scale, offset, None, None, torch.randn(24), group_size)
    packed, graph = cpu.pack(weight, name, exact=True), cpu.NPUGraph()
    with cpu.graph(graph):
        out = cpu.npu_weight_quant_batchmatmul(x, packed, *rest)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(out, cpu.npu_weight_quant_batchmatmul(x, packed, *rest))
        assert not torch.equal(out, cpu.npu_weight_quant_batchmatmul(x, cpu.pack(weight, name), *rest))
        assert_close(out, operators.npu_weight_quant_batchmatmul(x, weight, *rest), atol=2e-6, rtol=1e-6)


def test_warm_up_and_capture_run_no_kernel(monkeypatch):
    model, runs = Model(), []
    with monkeypatch.context() as patch:
        patch.setattr(native, "run", runs.append)
        with cpu.warm_up():
            assert not model.forward([[1, 1]]).any()
        assert not model.capture()[1].any() and not runs
    assert model.forward([[1, 1]]).all()


def test_c_calls_replay_together_and_stop_at_attention(monkeypatch):
    runs, run = [], native.run
    monkeypatch.setattr(native, "run", lambda calls: runs.append(run(calls)))
    graph, out = Model(layers=5).capture()
    runs.clear()
    out.fill_(torch.nan)
    graph.replay()
    assert len(runs) == 1
    graph.update([{}])
    assert len(runs) == 2 and out.isfinite().all()


def test_layers_and_graphs_share_memory_but_live_outputs_do_not():
    pool, small, large = cpu.graph_pool_handle(), Model(layers=3), Model(layers=30)
    first, first_out = small.capture(pool)
    blocks = len(pool._blocks)
    second, second_out = large.capture(pool)
    assert len(pool._blocks) <= blocks + 1
    step(first, [2, 6])
    step(second, [5, 5])
    assert torch.equal(first_out, small.forward([[2, 6]]))
    assert torch.equal(second_out, large.forward([[5, 5]]))


def test_pieces_with_eager_attention_between():
    model, pool, pieces, gaps = Model(layers=3), cpu.graph_pool_handle(), [], []
    capture = ExitStack()

    def begin_piece():
        pieces.append(cpu.NPUGraph())
        capture.enter_context(cpu.graph(pieces[-1], pool))

    def split(x, lengths):
        capture.close()
        gaps.append((x, model.attend(x, lengths)))
        begin_piece()
        return gaps[-1][1]

    with capture:
        begin_piece()
        out = model.forward([[1, 1]], split) + 1
    model.x.normal_()
    for piece, (x, attended) in zip(pieces, gaps, strict=False):
        piece.replay()
        attended.copy_(model.attend(x, [6, 7]))
    pieces[-1].replay()
    assert torch.equal(out, model.forward([[6, 7]]) + 1)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: int(x[0]),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x.bincount(),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0),
        lambda x: x.repeat_interleave(x),
        lambda x: torch.nn.functional.one_hot(x),
        lambda x: torch.equal(x, x),
        lambda x: cpu.synchronize(),
    ],
)
def test_host_reads_cannot_be_captured(read):
    x, graph = torch.arange(3), cpu.NPUGraph()
    with pytest.raises(RuntimeError, match="cannot capture"), cpu.graph(graph):
        read(x)
    read(x)  # the failed capture has left nothing behind
    with pytest.raises(RuntimeError, match="finished capture"):
        graph.replay()


def test_a_waiting_replay_allows_only_its_update():
    graph, _ = Model().capture()
    with pytest.raises(RuntimeError, match="No replay waits"):
        graph.update([{}])
    for wrong in (graph.replay, cpu.synchronize, cpu.Event().synchronize):
        graph.replay()
        with pytest.raises(RuntimeError, match="waits for its update"):
            wrong()
    step(graph, [2, 2])
    with pytest.raises(RuntimeError, match="No replay waits"):
        graph.update([{}])


@pytest.mark.parametrize("fence", ["none", "too early", "not waited for", "right"])
def test_an_update_needs_the_previous_replay_fenced(fence):
    pool, model, event = cpu.graph_pool_handle(), Model(), cpu.Event()
    (first, _), (second, out) = model.capture(pool), model.capture(pool)
    event.record()
    step(first, [2, 2])
    if fence in ("not waited for", "right"):
        event.record()
    if fence in ("too early", "right"):
        event.synchronize()
    second.replay()
    if fence == "right":
        second.update([{"actual_seq_lengths_kv": [3, 3]}])
        assert torch.equal(out, model.forward([[3, 3]]))
    else:
        with pytest.raises(RuntimeError, match="race"):
            second.update([{}])


def test_bad_updates():
    graph, _ = Model().capture()
    with pytest.raises(RuntimeError, match="1 or 2 dicts"):
        step(graph, [1, 1], [1, 1], [1, 1])
    with pytest.raises(RuntimeError, match="2 entries"):
        step(graph, [1])
    with pytest.raises(ValueError, match="KV length"):
        step(graph, [1, 9])


def test_an_abandoned_replay_does_not_reach_the_next_engine():
    graph, _ = Model().capture()
    graph.replay()
    del graph
    model = Model()
    graph, out = model.capture()
    step(graph, [2, 3])
    assert torch.equal(out, model.forward([[2, 3]]))


def test_collectives_on_two_ranks(tmp_path):
    script = """
        import sys, torch, torch.distributed as dist
        from nano_npu import cpu

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
        with torch.inference_mode():
            x, graph = torch.zeros(2), cpu.NPUGraph()
            with cpu.graph(graph):
                total, both, part = x * 2, x.new_empty(4), x.new_empty(2)
                dist.all_reduce(total)
                dist.all_gather_into_tensor(both, total + rank)
                dist.reduce_scatter_tensor(part, both)
            for value in (1, 5):
                x.fill_(value + rank)
                graph.replay()
                assert part.tolist() == [2 * (4 * value + 2 + rank)] * 2, part
        assert "torch._dynamo" not in sys.modules  # importing it would add seconds to the start
        dist.destroy_process_group()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ranks = [subprocess.Popen([*command, str(rank), f"file://{tmp_path}/store"]) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_torch_calls_in_a_capture_see_the_integers_that_kernels_will_make():
    x = torch.arange(5.0)
    source = torch.tensor([[1], [2]], dtype=torch.int32)
    stale = torch.full_like(source, -99)
    graph = cpu.NPUGraph()
    with cpu.graph(graph):
        copied = x[stale.copy_(source)]
        joined = x.index_select(0, torch.cat([source, source], 1).flatten() - 1)
        divided = 8 // source.index_select(0, source[:, 0] - 1)
        quotients = source // source.index_select(0, source[:, 0] - 1)
    source.copy_(torch.tensor([[2], [1]]))
    graph.replay()
    assert (copied.tolist(), joined.tolist()) == ([[2], [1]], [1, 1, 0, 0])
    assert (divided.tolist(), quotients.tolist()) == ([[8], [4]], [[2], [0]])


def test_large_eager_results_reuse_memory_but_never_that_of_a_live_one():
    x = torch.randn(64, 2048)
    first = cpu.npu_swiglu(x)
    view, address, expected = first[3], first.data_ptr(), first[3].clone()
    del first
    second = cpu.npu_swiglu(x + 1)
    assert second.data_ptr() != address and torch.equal(view, expected)
    del view
    assert cpu.npu_swiglu(x).data_ptr() == address
    cpu.empty_cache()
    assert torch.equal(second, cpu.npu_swiglu(x + 1))


def test_a_replayed_lookup_follows_its_indices_and_refuses_a_bad_one():
    table, indices = torch.randn(5, 3), torch.tensor([4, 0], dtype=torch.int32)
    graph = cpu.NPUGraph()
    with torch.inference_mode(), cpu.graph(graph):
        rows = torch.nn.functional.embedding(indices, table)
        column = table[:, 0].contiguous().index_select(0, indices)
    indices[0] = 2
    graph.replay()
    assert torch.equal(rows, table[[2, 0]]) and torch.equal(column, table[[2, 0], 0])
    indices[1] = 5
    with pytest.raises(IndexError):
        graph.replay()
