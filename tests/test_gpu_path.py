"""What a GPU runs, as far as a CPU can: FlexAttention and its mask, compiled layers, NF4 and the memory plan."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn.attention import flex_attention
from transformers import AutoConfig

from tests import strategies
from tests.helpers import tiny_model, tooltune
from tests.test_tree_model import awkward_rows, gradients, plain_and_tree, plain_loss
from tooltune.chat.prefix_tree import LabelledRow, build_tree
from tooltune.config import LoraSettings
from tooltune.model import attention, flex, head, lora, tree_forward
from tooltune.model.footprint import GB, Footprint
from tooltune.model.loading import load_base
from tooltune.model.self_check import choose_path
from tooltune.model.support import TREE_MODEL_TYPES
from tooltune.model.tree_forward import Kernels, use_prefix_tree
from tooltune.model_files import ModelFiles
from tooltune.training import batching

CPU = torch.device("cpu")


def random_tree(shared, *own):
    random = np.random.default_rng(shared)
    prefix = random.integers(64, size=shared)
    rows = [np.concatenate([prefix, random.integers(64, size=size)]) for size in own]
    return build_tree([LabelledRow(row, row) for row in rows])


@given(st.lists(strategies.labelled_rows(), min_size=1, max_size=8), st.none() | st.integers(1, 6), st.integers(1, 4))
def test_the_blocks_and_the_mask_give_exactly_the_ancestors_in_the_window(rows, window, size):
    tree = build_tree(rows)
    expected = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        for depth, node in enumerate(path):
            expected[node, path[max(0, depth + 1 - (window or 99)) : depth + 1]] = True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", size)
        mask = flex.block_mask(tree, window, CPU)

    def covered(counts, indices):
        blocks = np.zeros(indices.shape[-2:], bool)
        for row, (count, listed) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            blocks[row, listed[:count].tolist()] = True
        return blocks.repeat(size, 0).repeat(size, 1)[: len(tree), : len(tree)]

    nodes = torch.arange(len(tree))
    passes = mask.mask_mod(0, 0, nodes[:, None], nodes).numpy()
    partial, full = covered(mask.kv_num_blocks, mask.kv_indices), covered(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    assert np.array_equal(full | (partial & passes), expected)


@given(st.lists(strategies.labelled_rows(), min_size=1, max_size=8), st.integers(1, 40))
def test_even_passes_are_as_few_and_train_every_token(rows, budget):
    even, greedy = batching.even_passes(rows, budget), batching.passes(rows, budget)
    assert len(even) == len(greedy)
    assert sorted(target for tree in even for target in tree.targets) == sorted(build_tree(rows).targets)


def test_no_pass_is_left_short():
    rows = [LabelledRow(tokens, tokens) for tokens in np.arange(12).repeat(101).reshape(12, 101)]
    assert list(map(len, batching.passes(rows, 500))) == [500, 500, 200]
    assert list(map(len, batching.even_passes(rows, 500))) == [400, 400, 400]


def test_blocks_that_no_query_sees_are_skipped():
    mask = flex.block_mask(random_tree(1024, *[128] * 32), None, CPU)
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).max() <= 1024 / 128 + 3


@torch.no_grad()
def test_the_compiled_kernel_gives_the_reference_scores():
    tree = random_tree(300, 150, 20, 200)
    torch.manual_seed(0)
    query, key, value = torch.randn(2, len(tree), 3, 16), *torch.randn(2, 2, len(tree), 16)
    for window in (None, 140):
        expected = attention.TreeAttender(tree).attend(0, query, key, value, attention.Scoring(0.4, 2.0, window))
        heads, mask = query.transpose(1, 2).flatten(0, 1), flex.block_mask(tree, window, CPU)
        actual = torch.compile(flex._attend)(heads[None], key[None], value[None], mask, 0.4, 2.0)
        torch.testing.assert_close(actual[0], expected.transpose(1, 2).flatten(0, 1), atol=1e-5, rtol=1e-4)


@pytest.fixture
def traced(monkeypatch):
    """Counts graphs, and runs them with torch's reference FlexAttention, whose backward pass works on a CPU."""
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, compile_, options = (
        CompileCounterWithBackend("aot_eager"),
        torch.compile,
        flex_attention._apply_kernel_options,
    )
    monkeypatch.setattr(torch, "compile", lambda function, **given: compile_(function, backend=counter, **given))
    monkeypatch.setattr(flex, "attend", torch.compile(flex._attend, fullgraph=True, dynamic=True))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(
        flex_attention, "_apply_kernel_options", lambda *given: options(*given) | {"OUTPUT_LOGSUMEXP": True}
    )
    torch.compiler.reset()
    return counter


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
def test_gradients_through_flex_attention_equal_the_plain_ones(model_type, traced, monkeypatch):
    monkeypatch.setattr(flex, "BLOCK", 16)
    plain, on_tree = plain_and_tree(model_type, kernels=Kernels(attention=True))
    plain_loss(plain, awkward_rows()).backward()
    on_tree(tree=build_tree([row.labelled() for row in awkward_rows()])).losses.sum().backward()
    assert traced.frame_count
    for name, wanted in gradients(plain).items():
        assert (gradients(on_tree)[name] - wanted).norm() < 1e-4 * wanted.norm(), name


@pytest.mark.parametrize(("kernels", "most_graphs"), [(Kernels(True, True), 2), (Kernels(layers=True), 12)])
def test_layers_compile_once_for_every_length(kernels, most_graphs, traced):
    """With FlexAttention a layer is one graph. Torch 2.13 traces it again after its first call sets a global."""
    base = tiny_model("gemma2", num_hidden_layers=10, layer_types=["sliding_attention", "full_attention"] * 5)
    model = lora.add_adapter(base, LoraSettings()).train()
    assert choose_path(base, kernels, CPU) == (kernels, None)
    use_prefix_tree(base, kernels)
    model(tree=random_tree(140, 5, 9)).losses.sum().backward()
    with torch.compiler.set_stance("fail_on_recompile"):
        for shared, recomputed in ((33, 0), (150, 5), (301, 10)):
            model(tree=random_tree(shared, 7, 40), recomputed_layers=recomputed).losses.sum().backward()
        with torch.no_grad():
            model(tree=random_tree(150, 7, 40))
    assert 0 < traced.frame_count <= most_graphs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [None, "window", "softcap", "head"])
def test_the_self_check_passes_the_tree_and_finds_planted_faults(fault, dtype, monkeypatch):
    base = tiny_model("gemma2", sliding_window=4096).to(dtype)
    lora.add_adapter(base, LoraSettings()).train()
    before, scoring = {name: value.clone() for name, value in base.state_dict().items()}, attention.Scoring
    if fault == "head":
        monkeypatch.setattr(head, "soft_cap_slope", lambda capped, cap: torch.ones_like(capped))
    elif fault:
        monkeypatch.setattr(attention, "Scoring", lambda *given: scoring(**vars(scoring(*given)) | {fault: None}))
    assert choose_path(base, Kernels(), CPU).kernels == (None if fault else Kernels())
    assert (base.config.sliding_window, tree_forward.is_on_tree(base)) == (4096, False)
    assert all(torch.equal(value, before[name]) for name, value in base.state_dict().items())


def test_qlora_gradients_are_the_same_after_an_evaluation_pass(tiny_llama):
    base = load_base(ModelFiles.locate(str(tiny_llama)), torch.bfloat16, CPU, nf4=True)
    model = lora.add_adapter(base, LoraSettings()).train()
    assert base.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8
    assert choose_path(base, Kernels(), CPU) == (Kernels(), None)
    use_prefix_tree(base)
    tree, weights = random_tree(20, 5, 9), [weight for weight in model.parameters() if weight.requires_grad]
    before = torch.autograd.grad(model(tree=tree).losses.sum(), weights)
    with torch.no_grad():
        model.eval()(tree=tree)
    after = torch.autograd.grad(model.train()(tree=tree).losses.sum(), weights)
    assert any(gradient.any() for gradient in before)
    assert all(map(torch.equal, before, after, strict=True))


def test_a_qlora_run_exports_into_the_unquantised_base(arguments, tiny_llama, tmp_path):
    own = ["model.quantization=nf4", "training.bf16=true", "eval.max_new_tokens=2", f"output_dir={tmp_path}"]
    metrics = json.loads(tooltune("run", *arguments, *own, "--json").stdout)
    assert metrics["tuned"]["loss"] < metrics["base"]["loss"]
    assert (len(metrics["gguf"]), metrics["verified"]) == (1, True)
    name, adapter = "model.layers.1.mlp.up_proj", load_file(tmp_path / "adapter/adapter_model.safetensors")
    base, merged = (load_file(at / "model.safetensors")[f"{name}.weight"] for at in (tiny_llama, tmp_path / "release"))
    down, up = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    assert up.dtype == torch.float32
    torch.testing.assert_close(merged, base + 2 * up @ down)


def test_importing_bitsandbytes_opens_no_connection():
    watch = "import os, sys; sys.addaudithook(lambda event, _: event == 'socket.getaddrinfo' and os._exit(3))"
    code = f"{watch}; os.environ.pop('LOCAL_KERNELS'); import tooltune.model, bitsandbytes"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("model_type", ["gemma2", "llama", "qwen3"])
def test_the_estimate_of_what_a_layer_keeps(model_type):
    def kept_bytes(layers):
        shape = {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers, "intermediate_size": 256}
        base = tiny_model(model_type, **shape).bfloat16()
        model, kept = lora.add_adapter(base, LoraSettings()), {}
        use_prefix_tree(base)

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(tree=tree)
        return sum(kept.values()), base.config

    tree = random_tree(1000, 12, 12)
    (two, _), (three, config) = kept_bytes(2), kept_bytes(3)
    estimate = Footprint.of(config, LoraSettings(), torch.bfloat16, on_cpu=True).kept_per_token * len(tree)
    assert estimate == pytest.approx(three - two, rel=0.15)


def test_gemma_9b_recomputes_only_as_far_as_memory_needs(public_data):
    config = AutoConfig.from_pretrained(public_data / "gemma2/config-9b.json")
    full, nf4 = (Footprint.of(config, LoraSettings(), torch.bfloat16, on_cpu=False, nf4=flag) for flag in (False, True))
    assert (full.weights, full.adapter) == pytest.approx((2 * 9.24e9, 16 * 54e6), rel=0.01)
    assert full.layers_to_recompute(4096, 80 * GB) == nf4.layers_to_recompute(512, 24 * GB) == 0
    needed = nf4.layers_to_recompute(4096, 24 * GB)
    assert nf4.total(4096, needed) <= 0.85 * 24 * GB < nf4.total(4096, needed - 1)
    assert nf4.total(4096, nf4.layers_to_recompute(4096, 16 * GB)) < 16 * GB
