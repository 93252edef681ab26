"""The prefix tree against plain transformers, one row at a time, in float32."""

import copy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from tests.helpers import tiny_model
from tests.strategies import labelled_rows
from tooltune.chat.prefix_tree import IGNORED, LabelledRow, build_tree
from tooltune.chat.token_rows import Span, TokenRow
from tooltune.model import attention, branches, head
from tooltune.model.decoding import greedy_replies
from tooltune.model.loading import load_base
from tooltune.model.lora import streamline_adapters
from tooltune.model.support import TREE_MODEL_TYPES
from tooltune.model.tree_forward import Kernels, use_prefix_tree
from tooltune.model_files import ModelFiles
from tooltune.training import lanes


def awkward_rows():
    random = np.random.default_rng(0)
    listing, first, second, other = (random.integers(3, 64, size) for size in (21, 19, 14, 45))
    long = np.concatenate([listing, first])
    return [
        TokenRow(long, [Span(0, 25, 30), Span(1, 34, 40)]),
        TokenRow(np.concatenate([listing, second]), [Span(0, 21, 35)]),
        TokenRow(other, [Span(0, 1, 9), Span(1, 30, 45)]),
        TokenRow(long, [Span(0, 25, 30), Span(1, 34, 40)]),  # a duplicate
        TokenRow(long[:30], [Span(0, 25, 30)]),  # a prefix of another row
        TokenRow(np.concatenate([long[:27], second]), [Span(0, 25, 41)]),  # branches inside a trained turn
    ]


def plain_and_tree(model_type, targets="all-linear", kernels=None, **changes):
    config = LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM", init_lora_weights=False)
    plain = get_peft_model(tiny_model(model_type, **changes), config)
    on_tree = copy.deepcopy(plain)
    use_prefix_tree(on_tree.get_base_model(), kernels or Kernels())
    return plain, on_tree


def plain_loss(model, rows):
    total = 0
    for tokens, labels in (row.labelled() for row in rows):
        mean = model(input_ids=torch.tensor(tokens)[None], labels=torch.tensor(labels)[None]).loss
        total = total + mean * int((labels != IGNORED).sum())
    return total


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
@pytest.mark.parametrize(("block", "recomputed"), [(7, 0), (128, 2)])
def test_loss_and_every_gradient_equal_the_plain_ones(model_type, block, recomputed, monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK_QUERIES", block)
    monkeypatch.setattr(attention, "KEY_MULTIPLE", 4)
    monkeypatch.setattr(attention, "MAX_KEYS_KEPT", 3 * block)  # some blocks keep their weights and some recompute
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 64 * block)
    plain, on_tree = plain_and_tree(model_type)
    expected = plain_loss(plain.train(), awkward_rows())
    actual = on_tree.train()(
        tree=build_tree([row.labelled() for row in awkward_rows()]), recomputed_layers=recomputed
    ).losses.sum()
    expected.backward()
    actual.backward()

    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert len(gradients(plain)) == 2 * 7 * 2
    for name, wanted in gradients(plain).items():
        assert (gradients(on_tree)[name] - wanted).norm() < 1e-4 * wanted.norm(), name


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
@pytest.mark.parametrize(("targets", "recomputed"), [("all-linear", 0), ("all-linear", 2), (["down_proj"], 1)])
def test_a_trunk_is_computed_once_and_changes_no_gradient(model_type, targets, recomputed, monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK_QUERIES", 7)
    monkeypatch.setattr(lanes, "MIN_TRUNK", 8)
    monkeypatch.setattr("torch.get_num_threads", lambda: 2)
    random = np.random.default_rng(0)
    listing = random.integers(3, 64, 21)
    rows = [TokenRow(np.r_[listing, n, random.integers(3, 64, 14)], [Span(0, 21 + n, 36)]) for n in range(6)]
    plain, on_tree = plain_and_tree(model_type, targets)
    plan = lanes.plan([row.labelled() for row in rows], 50)
    assert (plan.shared, plan.nodes) == (20, 20 + 6 * 15)  # the listing's last node predicts, and so is in each pass

    def loss_of(tree, attender):
        return on_tree.train()(tree=tree, attender=attender, recomputed_layers=recomputed).losses.sum()

    actual = lanes.Lanes().backward(plan, loss_of, [one for one in on_tree.parameters() if one.requires_grad])
    expected = plain_loss(plain.train(), rows)
    expected.backward()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, wanted in gradients(plain).items():
        assert (gradients(on_tree)[name] - wanted).norm() < 1e-4 * wanted.norm(), name


@given(st.lists(labelled_rows(), min_size=1, max_size=8), st.integers(0, 9), st.integers(1, 60))
def test_a_plan_trains_each_token_once_and_none_in_its_trunk(rows, listing, budget):
    rows = [
        LabelledRow(np.r_[[7] * listing, tokens].astype(int), np.r_[[IGNORED] * listing, labels].astype(int))
        for tokens, labels in rows
    ]
    with patch.object(lanes, "MIN_TRUNK", 2):
        plan = lanes.plan(rows, budget)
    trees = [tree for lane in plan.lanes for tree in lane]
    assert sorted(np.concatenate([tree.targets for tree in trees])) == sorted(build_tree(rows).targets)
    for tree in trees if plan.trunk else ():
        assert tree.tokens[: plan.shared].tolist() == plan.trunk.tokens.tolist()
        assert plan.shared < len(tree)
        assert (tree.predictors >= plan.shared).all()


@pytest.mark.parametrize(
    "change", [{"sliding_window": 999}, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}]
)
def test_the_tiny_gemma_is_one_whose_caps_and_window_matter(change):
    with_it, without = (plain_and_tree("gemma2", **changes)[0] for changes in ({}, change))
    for model in (with_it, without):
        plain_loss(model, awkward_rows()).backward()
    for name, gradient in gradients(with_it).items():
        assert (gradients(without)[name] - gradient).norm() > 0.01 * gradient.norm(), name


def test_an_update_smaller_than_bfloat16s_spacing_is_not_rounded_away():
    torch.manual_seed(0)
    model = get_peft_model(
        torch.nn.Sequential(torch.nn.Linear(64, 512, bias=False)).bfloat16(), LoraConfig(target_modules=["0"])
    )
    streamline_adapters(model)
    layer, inputs = model.base_model.model[0], torch.randn(1, 256, 64).bfloat16()
    before = layer(inputs)
    layer.lora_B["default"].weight.data.normal_(std=1e-4)
    update = inputs.float() @ layer.get_delta_weight("default").T
    kept = ((layer(inputs).float() - before.float()) * update).sum() / update.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.1)


def test_loading_fetches_no_kernels_from_the_hub(tiny_llama):
    assert not load_base(ModelFiles.locate(str(tiny_llama)), torch.float32, torch.device("cpu")).use_kernels


@pytest.mark.parametrize("model_type", TREE_MODEL_TYPES)
@pytest.mark.parametrize("group", [(3, 10), (64, 999)])
def test_replies_equal_greedy_generate(model_type, group, monkeypatch):
    monkeypatch.setattr(branches, "CPU_GROUP", group)
    monkeypatch.setattr(branches, "_STEPS_PER_REPACK", 3)
    plain, on_tree = (model.eval() for model in plain_and_tree(model_type, tie_word_embeddings=False))
    stops, limit = list(range(5, 64, 7)), 20

    def generated(prompt):
        inputs = torch.tensor(prompt)[None]
        output = plain.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=limit,
            do_sample=False,
            eos_token_id=stops,
        )
        return output[0, len(prompt) :].tolist()

    # References that the model follows wholly or in part, beside those that it leaves at once.
    rows = awkward_rows()
    for row in awkward_rows():
        prompt = row.tokens[: row.spans[0].start].tolist()
        reply = generated(prompt)
        for reference in (reply, [*reply[: len(reply) // 2], 4, 5]):
            rows.append(TokenRow(np.array(prompt + reference), [Span(0, len(prompt), len(prompt) + len(reference))]))

    ended = greedy_replies(on_tree.get_base_model(), rows, stops, lambda *_: limit)
    turns, losses, replies = map(list, zip(*sorted(ended), strict=True))

    assert turns == list(range(len(turns)))
    assert replies == [generated(row.tokens[: span.start]) for row in rows for span in row.spans]
    assert len(set(map(len, replies))) > 2
    assert sum(losses) == pytest.approx(plain_loss(plain, rows).item(), rel=1e-5)
