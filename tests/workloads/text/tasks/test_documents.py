"""--document-attention, against stock transformers run on each document alone."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from tokenizers.processors import TemplateProcessing
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import isotrain
from isotrain import InputError
from isotrain.engine.feed import to_device
from isotrain.engine.seeds import scrambled
from isotrain.models.building import enable_gradient_checkpointing
from isotrain.models.dropout import RowMasks
from isotrain.models.fast import pack, packer_of, speed_up
from isotrain.workloads.text.examining import Examiner
from isotrain.workloads.text.tasks.base import TaskSettings
from isotrain.workloads.text.tasks.causal_lm import CausalLanguageModel
from isotrain.workloads.text.tasks.documents import document_starts
from tests.models.test_fast import assert_same_function
from tests.support import reference
from tests.support.families import DECODERS, GROUPED, build
from tests.support.promise import assert_matches_a_plain_loop, assert_one_model_through_a_kill
from tests.support.runs import assert_same_run
from tests.support.tiny import text_tokenizer

END, CPU = 0, torch.device("cpu")
LENGTHS = [[1, 17, 2, 9, 3], [32], [4, 1, 1, 6, 13, 1], [2]]
"""Of each block's documents. The last one of a block is unfinished."""
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 14, "rope_theta": 100.0}
LONGROPE |= {"short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
UNPACKED = {
    "opt": {},
    "bloom": {},
    "mamba": {"state_size": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 14},
    "llama": {"rope_parameters": LONGROPE},
}


def documents_of(lengths):
    generator = np.random.default_rng(0)
    blocks = [[generator.integers(3, 9, length) for length in block] for block in lengths]
    for document in (document for block in blocks for document in block[:-1]):
        document[-1] = END
    return blocks


def blocks_of(lengths=LENGTHS):
    """In the narrow type of a prepared corpus."""
    return [{"input_ids": np.concatenate(each).astype("<u2")} for each in documents_of(lengths)]


def task_for(model, max_length=32):
    settings = TaskSettings(task="causal-lm", max_length=max_length)
    task = CausalLanguageModel(settings, model.config, text_tokenizer())
    task.configure(None, SimpleNamespace(document_attention=True))
    return task


def output_of(model, blocks, places=None, device=CPU, max_length=32):
    task = task_for(model, max_length)
    with RowMasks(scrambled(5, places or range(len(blocks))), device).applied():
        return task.loss(model, to_device(task.collate(blocks), device))


def loss_alone(model, document):
    ids = torch.as_tensor(document)[None]
    logits = model(ids, use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="sum")


def sped_up(model):
    fast = copy.deepcopy(model)
    speed_up(fast)
    return fast


@pytest.mark.parametrize(
    ("family", "packed"), [*((name, True) for name in DECODERS), *((n, False) for n in UNPACKED)]
)
def test_each_document_is_computed_as_if_it_were_alone(family, packed):
    stock = build(family, "CausalLM", **{} if packed else UNPACKED[family])
    model = sped_up(stock)
    assert Examiner(task_for(model), model, CPU, "fp32").check_fast_path() is None
    assert bool(packer_of(model)) == packed
    output = output_of(model, blocks_of())
    alone = [sum(loss_alone(stock, each) for each in block) for block in documents_of(LENGTHS)]
    assert_same_function(model, output.loss_sum, stock, sum(alone))
    torch.testing.assert_close(output.row_losses, torch.stack(alone).detach())
    assert output.target_count == sum(length - 1 for block in LENGTHS for length in block)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_dropout_is_the_same_on_either_path_in_any_pass_and_when_recomputed(family):
    plain, blocks = build(family, "CausalLM", dropout=0.3), blocks_of()
    packed, recomputed = copy.deepcopy(plain), copy.deepcopy(plain)
    for model in (packed, recomputed):
        enable_gradient_checkpointing(model)
    speed_up(packed)
    for model in (packed, recomputed):
        plain.zero_grad()
        total = sum(output_of(plain, [block], [n]).loss_sum for n, block in enumerate(blocks))
        assert_same_function(model, output_of(model, blocks).loss_sum, plain, total)
    assert output_of(packed, blocks, [1, 0, 2, 3]).loss_sum.item() != pytest.approx(total.item())


def test_two_copies_of_a_document_get_different_dropout():
    model, document = build("gpt2", "CausalLM", dropout=0.3), [5, 6, 7, END]
    once, twice = (output_of(model, [{"input_ids": np.array(document * n)}]) for n in (1, 2))
    assert twice.loss_sum.item() != pytest.approx(2 * once.loss_sum.item(), rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mamba"])
def test_a_pass_never_waits_for_its_device(family):
    model = sped_up(build(family, "CausalLM", dropout=0.3).to("meta"))
    output_of(model, blocks_of(), device=torch.device("meta")).loss_sum.backward()
    assert model.get_input_embeddings().weight.grad.is_meta


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_block_without_a_target_has_no_loss(family):
    model = sped_up(build(family, "CausalLM"))
    output = output_of(model, blocks_of([[1, 1, 1]]))
    output.loss_sum.backward()
    assert output.loss_sum.item() == output.target_count == 0
    assert not model.get_input_embeddings().weight.grad.any()


def test_short_documents_are_not_padded_to_a_long_one():
    lengths = [200, 30, 7, *[2] * 130, *[1] * 15]
    model, shapes = build("opt", "CausalLM", max_position_embeddings=512), []
    model.get_input_embeddings().register_forward_hook(lambda _, i, o: shapes.append(i[0].shape))
    output_of(model, blocks_of([lengths]), max_length=512)
    assert sum(shape.numel() for shape in shapes) <= 3 * sum(lengths)
    # The workers of a sharded model stay in step only if every pass calls it as often.
    calls = len(shapes)
    output_of(model, blocks_of([[512]]), max_length=512)
    assert len(shapes) == 2 * calls

    for device in (CPU, torch.device("meta")):  # Any other than the CPU is grouped as a GPU is.
        packed = pack.DocumentPack(np.array([512]), device, np.array(lengths))
        parts = packed.split(torch.zeros(512, device=device))
        assert sum(part.numel() for part in parts) <= 3 * sum(lengths)


def test_a_token_that_both_opens_and_ends_documents_stays_with_its_own():
    def starts(ids, also_starts=True):
        return document_starts(np.array(ids), END, also_starts=also_starts).tolist()

    assert starts([0, 5, 0, 0, 6, 7, 0, 0]) == [0, 3, 7]
    assert starts([0, 0, 5, 0]) == [0, 1]
    assert starts([0, 5, 0, 6]) == [0, 3]
    assert starts([0, 5, 0, 0, 6], also_starts=False) == [0, 1, 3, 4]


def test_a_tokenizer_that_opens_with_its_end_token_is_recognised():
    model = build("opt", "CausalLM")
    task = task_for(model)
    task.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<end> $A", special_tokens=[("<end>", END)]
    )
    batch = task.collate([{"input_ids": np.array([END, 5, END, END, 6, 7, END])}])
    assert batch["targets"].tolist() == [5, END, 6, 7, END]


def test_a_packed_path_that_mixes_documents_is_turned_off(monkeypatch):
    model = sped_up(build("gpt2", "CausalLM"))
    monkeypatch.setattr(pack.DocumentPack, "positions", pack.Pack.positions)
    assert "other results" in Examiner(task_for(model), model, CPU, "fp32").check_fast_path()


def stock_loss(model, tokenizer, rows, _epoch=None, block=20):
    """Of the rows' blocks, cut again wherever a row ends. It has any balance loss in training."""
    documents = [tokenizer(row["text"] + "<end>").input_ids for row in rows]
    stream = torch.tensor([token for document in documents for token in document])
    stream = stream[:-1] if len(stream) % block == 1 else stream
    cuts = {*np.cumsum([*map(len, documents)]).tolist(), *range(block, len(stream), block)}
    pieces = stream.tensor_split(sorted(cut for cut in cuts if cut < len(stream)))
    loss = sum(loss_alone(model, piece) for piece in pieces) / (len(stream) - len(pieces))
    if model.config.model_type != "mixtral" or not torch.is_grad_enabled():
        return loss
    layers = zip(*(model(piece[None]).router_logits for piece in pieces), strict=True)
    return loss + 0.5 * load_balancing_loss_func(tuple(map(torch.cat, layers)), 4, 2)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_training_and_evaluation_follow_the_stock_loss_of_each_document(train, tiny, family):
    data = tiny.data("causal-lm", 9)
    rows = reference.read_rows(data)
    options = {"model": tiny.model(family), "train_data": data, "eval_data": data}
    options |= {"max_length": 20, "micro_batch_tokens": 40}
    options = train.options("causal-lm", document_attention=True, **options)
    run = assert_matches_a_plain_loop(options, transformers.AutoModelForCausalLM, stock_loss, 2)
    with torch.no_grad():
        expected = stock_loss(*reference.load("causal-lm", run.model), rows).item()
    assert run.column("eval_loss")[-1] == pytest.approx(expected, abs=1e-5)
    assert isotrain.evaluate(run, data)["loss"] == pytest.approx(expected, abs=1e-5)


def test_replay_divides_by_the_targets_within_documents(train, capsys):
    run = train("causal-lm", document_attention=True, max_steps=1)
    assert "each document, which ends with '<end>' (id 0)" in capsys.readouterr().err
    replayed = isotrain.replay(run, step=1)
    assert replayed.matches
    assert sum(row.loss for row in replayed.rows) == pytest.approx(run.column("loss")[0])


def test_another_task_refuses_the_option(train):
    with pytest.raises(InputError, match="--document-attention is for causal-lm"):
        train("sft", document_attention=True)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", pytest.param("mixtral", marks=pytest.mark.full)])
def test_one_model_through_a_kill(train, tiny, tmp_path, monkeypatch, family):
    options = tiny.recipe("causal-lm") | {"model": tiny.model(family, dropout=0.2)}
    options |= {"document_attention": True, "eval_data": tiny.data("causal-lm", 9, seed=1)}
    assert_one_model_through_a_kill(options, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "strategy", "exact"),
    [
        ("mixtral", "fsdp", True),
        pytest.param("gpt2", "ddp", True, marks=pytest.mark.full),
        *(
            pytest.param("olmo2", s, False, marks=pytest.mark.full)
            for s in ("fsdp", "zero2", "zero3")
        ),
    ],
)
def test_one_model_when_sharded_or_exact(train, tiny, family, strategy, exact):
    options = {"model": tiny.model(family, dropout=0.2), "document_attention": True, "exact": exact}
    options |= {"max_steps": 3, "eval_data": tiny.data("causal-lm", 9, seed=1)}
    alone = train("causal-lm", **options)
    shared = train("causal-lm", **options, workers=3, strategy=strategy)
    assert_same_run(shared, alone)
    assert shared.model_bytes == alone.model_bytes or not exact
