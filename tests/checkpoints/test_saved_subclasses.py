import pytest
import torch
from damaged_checkpoints import assert_refused, edit_json
from peft import LoraConfig, get_peft_model
from toy_checkpoints import text_model, toy_tokenizer
from toy_models import toy_batch
from transformers import pipeline

from vanilla_transformer import (
    VanillaTransformerConfig,
    VanillaTransformerForConditionalGeneration,
    average_checkpoints,
    write_report,
)
from vanilla_transformer.checkpoints.loading import load_checkpoint
from vanilla_transformer.checkpoints.saving import save_model
from vanilla_transformer.convert.run import convert

SIZES = {"d_model": 16, "d_ff": 16, "num_heads": 2, "encoder_layers": 1, "decoder_layers": 1}


class DampedConfig(VanillaTransformerConfig):
    damping: float = 1.0


class Damped(VanillaTransformerForConditionalGeneration):
    config_class = DampedConfig

    def __init__(self, config):
        super().__init__(config)
        feed_forward = self.model.decoder.layers[0].feed_forward
        feed_forward.activation = torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Softplus(config.damping))


class RenamedConfig(DampedConfig):
    model_type = "renamed_transformer"


class Renamed(Damped):
    config_class = RenamedConfig


MASK = torch.tensor([[0.0, -torch.inf], [0.0, 0.0]])


class WithBuffers(Damped):
    def __init__(self, config):
        super().__init__(config)
        self.extra = torch.nn.Linear(2, 2)
        self.extra.register_buffer("mask", MASK.clone())
        self.extra.register_buffer("steps", torch.tensor(0))
        self.extra.register_buffer("seen", torch.tensor([True, False]))
        self.extra.register_buffer("level", torch.tensor(0.0))


def save(kind, folder):
    torch.manual_seed(0)
    model = kind(kind.config_class(vocab_size=text_model().config.vocab_size, **SIZES, damping=3.0)).eval()
    save_model(model, toy_tokenizer(), folder)
    return model


@pytest.mark.parametrize("kind", [Damped, Renamed])
def test_a_subclass_loads_and_averages_as_itself(tmp_path, kind):
    model = save(kind, tmp_path / "saved")
    average_checkpoints([tmp_path / "saved"] * 2, tmp_path / "mean")
    for name in ("saved", "mean"):
        loaded, _ = load_checkpoint(tmp_path / name)
        assert (type(loaded), type(loaded.config), loaded.config.damping) == (kind, kind.config_class, 3.0)
        torch.testing.assert_close(loaded(**toy_batch()).logits, model(**toy_batch()).logits)


@pytest.mark.parametrize("kind", [Damped, Renamed])
def test_a_subclass_that_is_not_imported_is_refused_by_name(tmp_path, kind):
    save(kind, tmp_path)
    edit_json(tmp_path / "config.json", architectures=["NeverImported"])
    assert_refused(tmp_path, "import the module that defines NeverImported")


def test_the_pipeline_and_the_report_run_the_subclass_and_an_export_refuses_it(tmp_path):
    folder, tokenizer = tmp_path / "saved", toy_tokenizer()
    model = save(Damped, folder)
    assert type(pipeline("text-translation", model=folder).model) is Damped

    trace = write_report(folder, "She runs.", tmp_path / "report.html").trace
    labels = torch.tensor([trace.target_ids])
    logits = model(**tokenizer("She runs.", return_tensors="pt"), labels=labels).logits
    expected = logits.softmax(2).gather(2, labels[..., None]).flatten().tolist()
    assert [prediction.probability for prediction in trace.predictions] == pytest.approx(expected, rel=1e-4)

    assert_refused(folder, "this one does not", lambda path: convert(path, tmp_path / "marian", to="marian"))


def assert_buffers(folder, steps, level):
    expected = {"mask": MASK, "seen": torch.tensor([True, False])}
    expected |= {"steps": torch.tensor(steps), "level": torch.tensor(level)}
    torch.testing.assert_close(dict(load_checkpoint(folder)[0].extra.named_buffers()), expected)


def test_masks_and_counters_load_and_an_average_keeps_the_last_ones(tmp_path):
    model = save(WithBuffers, tmp_path / "first")
    model.extra.steps += 7
    model.extra.level += 3
    save_model(model, toy_tokenizer(), tmp_path / "last")
    average_checkpoints([tmp_path / "first", tmp_path / "last"], tmp_path / "mean")
    assert_buffers(tmp_path / "first", steps=0, level=0.0)
    assert_buffers(tmp_path / "mean", steps=7, level=1.5)


def test_an_adapter_may_hold_masks_and_counters(tmp_path):
    save(WithBuffers, tmp_path / "base")
    model = WithBuffers.from_pretrained(tmp_path / "base")
    adapted = get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", modules_to_save=["extra"]))
    model.extra.modules_to_save["default"].steps += 7
    adapted.save_pretrained(tmp_path / "adapter")
    assert_buffers(tmp_path / "adapter", steps=7, level=0.0)


@pytest.mark.parametrize(("name", "value"), [("mask", torch.nan), ("weight", -torch.inf)])
def test_nan_in_a_buffer_and_infinity_in_a_parameter_are_refused(tmp_path, name, value):
    model = save(WithBuffers, tmp_path)
    getattr(model.extra, name).data[0, 0] = value
    model.save_pretrained(tmp_path)
    assert_refused(tmp_path, f"not finite: extra.{name}")
