"""What works on a stock model works after `accelerate`."""

import copy
import io
import subprocess
import sys
import warnings
from abc import ABC
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from tests.nn.helpers import hx_of, states, tensors_in

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore:`torch.jit:FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "error::iterqa_fast.ops.FallbackWarning",
)


class Dense(nn.Module):
    def __init__(self, cell, **options):
        super().__init__()
        options = {"num_layers": 2, "batch_first": True, "bidirectional": True} | options
        self.rnn, self.drop = getattr(nn, cell.upper())(4, 3, **options), nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(self.rnn(nn.functional.dropout(x, 0.2, self.training))[0])


class Packing(Dense):
    def forward(self, x, lengths):
        pack = pack_padded_sequence(self.drop(x), lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(pack)[0], batch_first=True)[0]


class WithLengths(Dense):
    def forward(self, x, lengths):
        return self.rnn(x, lengths=lengths)[0]


def pair(kind, cell, **options):
    stock = kind(cell, **options).eval()
    ours = copy.deepcopy(stock)
    iq.accelerate(ours, dropout=True)
    return stock, ours


def inputs(kind, lengths=(3, 5)):
    x = torch.randn(2, 5, 4)
    return (x,) if kind is Dense else (x, torch.tensor(lengths))


def runs_on_the_kernel(model, *arguments):
    with iq.ops.record_backends() as used:
        model(*arguments)
    return used == {model.rnn.mode.lower(): {"cpu"}}


def test_a_stand_in_is_found_under_its_stock_class_and_is_still_told_apart(cell):
    stock, ours = getattr(nn, cell.upper()), getattr(iq.nn, cell.upper())

    class Derived(ours, ABC):
        pass

    assert {stock: "rule"}.get(ours) == {nn.Dropout: "rule"}.get(iq.nn.Dropout) == "rule"
    assert Derived not in {stock, ours}
    assert iq.nn.LSTM != nn.GRU
    assert isinstance(Derived(4, 3), ours)
    assert not isinstance(stock(4, 3), ours)
    assert not issubclass(stock, ours)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.parametrize("kind", [Dense, Packing])
def test_quantize_dynamic(cell, kind):
    stock, ours = (
        torch.ao.quantization.quantize_dynamic(model, {getattr(nn, cell.upper())})
        for model in pair(kind, cell)
    )
    assert type(ours.rnn) is type(stock.rnn) is getattr(torch.ao.nn.quantized.dynamic, cell.upper())
    arguments = inputs(kind)
    assert_close(ours(*arguments), stock(*arguments))


def test_quantize_dynamic_leaves_a_layer_that_was_built_to_take_lengths_and_says_so(cell):
    model, arguments = WithLengths(cell).eval(), inputs(WithLengths)
    model.rnn = getattr(iq.nn, cell.upper())(4, 3, batch_first=True)
    with pytest.warns(UserWarning, match=r"not quantised.*iq\.quantize"):
        quantised = torch.ao.quantization.quantize_dynamic(model)
    assert_close(quantised(*arguments), model(*arguments))


def test_flop_counts(cell):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(*inputs(Packing)).sum().backward()
        return counter.get_flop_counts()

    stock, ours = pair(Packing, cell)
    assert flops(ours) == flops(stock)
    assert sum(flops(ours)["Global"].values()) > 0


@pytest.mark.parametrize("kind", [Dense, Packing])
def test_a_script_shares_the_weights_and_leaves_the_model_fused(cell, kind):
    (stock, ours), arguments, file = pair(kind, cell), inputs(kind), io.BytesIO()
    scripted = torch.jit.script(ours)
    assert scripted.rnn.weight_hh_l0.data_ptr() == ours.rnn.weight_hh_l0.data_ptr()
    torch.jit.save(scripted, file)
    assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(*arguments), stock(*arguments))
    assert runs_on_the_kernel(ours, *arguments)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_scripted_layer_takes_all_that_the_stock_one_does(cell):
    options = {"proj_size": 2} if cell == "lstm" else {"bias": False}
    stock, ours = pair(Dense, cell, batch_first=False, **options)
    scripted, x = torch.jit.script(ours).rnn, torch.randn(5, 2, 4)
    state = list(states(cell, 4, 2, 3))
    state[0] = state[0][..., : stock.rnn.proj_size or 3]
    pack = pack_sequence([x[:2, 0], x[:, 1]], enforce_sorted=False)
    for overload, arguments in [
        (scripted._scripted__0, (x, hx_of(tuple(state)))),
        (scripted._scripted__0, (x[:, 0], hx_of(tuple(part[:, 0] for part in state)))),
        (scripted._scripted__1, (pack, hx_of(tuple(state)))),
    ]:
        assert_close(overload(*arguments), stock.rnn(*arguments))
    with pytest.raises(torch.jit.Error, match="Expected hidden size"):
        scripted._scripted__0(x[:, :1], hx_of(tuple(state)))


def test_a_script_never_skips_the_forward_pass_of_a_subclass():
    class Doubled(iq.nn.LSTM):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(RuntimeError, match="cannot compile Doubled"):
        torch.jit.script(nn.Sequential(Doubled(4, 3)))


def test_symbolic_trace_keeps_the_layers_whole_and_runs_their_hooks_once(cell):
    (stock, ours), (x,) = pair(Dense, cell), inputs(Dense)
    for model in (stock, ours):
        model.rnn.register_forward_pre_hook(lambda _, args: 2 * args[0])
    traced = torch.fx.symbolic_trace(ours)
    assert str(traced.graph) == str(torch.fx.symbolic_trace(stock).graph)
    assert_close(traced(x), stock(x))
    assert runs_on_the_kernel(traced, x)


def test_lengths_stay_an_input_of_a_recorded_graph(cell):
    (stock, _), (_, ours) = pair(Packing, cell), pair(WithLengths, cell)
    ours.load_state_dict(stock.state_dict())
    example, arguments = inputs(WithLengths), inputs(WithLengths, (5, 1))
    graphs = [
        torch.fx.symbolic_trace(ours),
        make_fx(ours)(*example),
        torch.export.export(ours, example).module(),
    ]
    for graph in graphs:
        assert_close(graph(*arguments), stock(*arguments))


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", [Dense, WithLengths])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_export(cell, kind, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    _, ours = pair(kind, cell, num_layers=1)
    torch.onnx.export(ours, inputs(kind), tmp_path / "model.onnx", dynamo=dynamo)
    session, arguments = runtime.InferenceSession(tmp_path / "model.onnx"), inputs(kind, (4, 1))
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), arguments, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), ours(*arguments))


def test_a_scale_that_comes_from_a_shape_exports(tmp_path):
    class Scaled(nn.Module):
        def forward(self, p, q):
            return iq.ops.attention(p, q, scale=q.shape[2] ** -0.5)[0]

    runtime = pytest.importorskip("onnxruntime")
    p, q, path = torch.randn(2, 5, 4), torch.randn(2, 3, 4), tmp_path / "model.onnx"
    torch.onnx.export(Scaled(), (p, q), path, input_names=["p", "q"], dynamo=False)
    [found] = runtime.InferenceSession(path).run(None, {"p": p.numpy(), "q": q.numpy()})
    assert_close(torch.from_numpy(found), Scaled()(p, q))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["BiLSTM", "BiGRU", "LSTM", "GRU"])
def test_the_default_onnx_exporter_keeps_the_time_axis_free(name, tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            options = {} if name.startswith("Bi") else {"batch_first": True, "bidirectional": True}
            self.rnn = getattr(iq.nn, name)(4, 3, 2, **options)

        def forward(self, x, lengths):
            return tensors_in(self.rnn(x, lengths=lengths))

    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, path, free = Encoder().eval(), tmp_path / "model.onnx", torch.export.Dim.DYNAMIC
    torch.onnx.export(model, inputs(WithLengths), path, dynamic_shapes=({0: free, 1: free}, [free]))
    assert name.removeprefix("Bi") in {node.op_type for node in onnx.load(path).graph.node}
    session = runtime.InferenceSession(path)
    for steps, lengths in ((3, [3, 1]), (7, [2, 0, 7])):
        x, lengths = torch.randn(len(lengths), steps, 4), torch.tensor(lengths)
        found = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
        assert_close([*map(torch.from_numpy, found)], model(x, lengths))


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_export_holds_only_torchs_operators_and_can_be_trained(cell, strict):
    (stock, ours), (x,) = pair(Dense, cell), inputs(Dense)
    with torch.no_grad():
        exported = torch.export.export(ours, (x,), strict=strict)
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert {getattr(target, "namespace", "aten") for target in calls} == {"aten"}
    module = exported.module()
    for model in (module, stock):
        model(x).square().sum().backward()
    assert_close(*({n: w.grad for n, w in m.named_parameters()} for m in (module, stock)))


_WITHOUT_THE_PACKAGE = """
import sys, torch
sys.modules["iterqa_fast"] = sys.modules["iterqa_kernels"] = None
for cell in ("lstm", "gru"):
    x, y = torch.load(f"{cell}.pt")
    torch.testing.assert_close(torch.export.load(f"{cell}.pt2").module()(x), y)
    torch.testing.assert_close(torch.jit.load(f"{cell}.script")(x), y)
"""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_saved_programs_run_where_the_package_is_absent(tmp_path):
    for cell in ("lstm", "gru"):
        (stock, ours), (x,) = pair(Dense, cell), inputs(Dense)
        torch.export.save(torch.export.export(ours, (x,)), tmp_path / f"{cell}.pt2")
        torch.jit.save(torch.jit.script(ours), tmp_path / f"{cell}.script")
        torch.save((x, stock(x).detach()), tmp_path / f"{cell}.pt")
    subprocess.run([sys.executable, "-c", _WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)


def test_opacus_replaces_the_layer(cell):
    validator = pytest.importorskip("opacus.validators").ModuleValidator
    stock, ours = (validator.fix(model) for model in pair(Dense, cell))
    assert type(ours.rnn).__name__ == type(stock.rnn).__name__
    assert type(ours.rnn).__name__.startswith("DP") or cell == "gru"
    (x,) = inputs(Dense)
    assert_close(ours.eval()(x), stock.eval()(x))


def test_the_dtypes_of_packed_output_under_autocast(cell):
    def dtypes(model):
        with torch.autocast("cpu", torch.bfloat16):
            pack, state = model.rnn(pack_sequence([torch.ones(3, 4), torch.ones(1, 4)]))
        return [x.dtype for x in (pack.data, *state)]

    stock, ours = pair(Dense, cell)
    assert dtypes(ours) == dtypes(stock)


@pytest.mark.skipif(not distributed.is_available(), reason="torch was built without it")
def test_restore_keeps_the_class_of_fsdp(cell, tmp_path, monkeypatch):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (stock, ours), (x,) = pair(Dense, cell), inputs(Dense)
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        for module in (ours.rnn, ours):
            fully_shard(module, mesh=mesh)
        assert runs_on_the_kernel(ours, x)
        iq.restore(ours)
        assert type(ours).__bases__ == (FSDPModule, Dense)
        assert isinstance(ours.rnn, FSDPModule)
        assert not isinstance(ours.rnn, iq.nn.LSTM | iq.nn.GRU)
        assert_close(ours(x), stock(x))
    finally:
        distributed.destroy_process_group()


def test_compiling_a_model_that_packs_adds_no_warning(cell):
    def compiled(model):
        torch.compiler.reset()
        with warnings.catch_warnings(record=True, action="always") as caught:
            y = torch.compile(model, backend="eager")(*arguments)
        return y, {str(warning.message) for warning in caught}

    (stock, ours), arguments = pair(Packing, cell), inputs(Packing)
    with iq.ops.record_backends() as used:
        got, our_warnings = compiled(ours)
    want, stock_warnings = compiled(stock)
    assert_close(got, want)
    assert our_warnings <= stock_warnings
    assert used == {cell: {"cpu"}}


@pytest.mark.parametrize("kind", [Dense, Packing])
def test_a_selective_checkpoint_keeps_the_kernel(cell, kind):
    (stock, ours), batch = pair(kind, cell), inputs(kind)
    saving_products = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    with iq.ops.record_backends() as used:
        checkpoint(ours, *batch, use_reentrant=False, context_fn=saving_products).sum().backward()
    stock(*batch).sum().backward()
    assert used == {cell: {"cpu"}}
    assert_close(*([w.grad for w in model.parameters()] for model in (ours, stock)))


@pytest.mark.parametrize(("kind", "like"), [(Dense, Dense), (WithLengths, Packing)])
def test_a_trace_with_gradients_on_passes_its_own_check(cell, kind, like):
    (_, ours), stock, batch = pair(kind, cell), like(cell).eval(), inputs(kind, (5, 1))
    stock.load_state_dict(ours.state_dict())
    with warnings.catch_warnings(action="ignore", category=iq.ops.FallbackWarning):
        assert_close(torch.jit.trace(ours, inputs(kind))(*batch), stock(*batch))


@pytest.mark.parametrize("kind", [Dense, Packing])
def test_functionalize(cell, kind):
    (stock, ours), batch = pair(kind, cell), inputs(kind)
    with warnings.catch_warnings(action="ignore", category=iq.ops.FallbackWarning):
        assert_close(torch.func.functionalize(ours)(*batch), stock(*batch))
