import math

import pytest

from vanilla_transformer import VanillaTransformerConfig, VanillaTransformerForConditionalGeneration
from vanilla_transformer.training.plan import recipes
from vanilla_transformer.training.plan.machine import Machine

LAPTOP, GPU, CLUSTER = (
    Machine(130e9, is_cpu=True),
    Machine(20e12, precision="bf16"),
    Machine(160e12, 8, precision="bf16"),
)
MULTI30K, WMT14 = (29_000, 420_000), (4_500_000, 130_000_000)  # pairs and target tokens


def plan_for(corpus, machine, minutes=None, recipe="default", preset=None, **given):
    pairs, tokens = corpus
    preset = preset or recipes.choose_preset(recipe, pairs, machine, minutes)
    config = VanillaTransformerConfig.from_preset(
        preset, vocab_size=recipes.choose_vocab_size(recipe, pairs, preset)
    )
    work = recipes.Workload(config=config, machine=machine, corpus_tokens=tokens, max_minutes=minutes)
    step_tokens = math.prod(recipes.plan_batches(recipe, work, given)) * machine.processes
    return (
        config,
        recipes.make_plan(recipe, work, math.ceil(tokens / step_tokens), 15_000, given),
        step_tokens,
    )


@pytest.mark.parametrize("machine", [LAPTOP, GPU, CLUSTER])
@pytest.mark.parametrize(
    ("preset", "steps", "averaged", "dropout"), [("base", 1e5, 5, 0.1), ("big", 3e5, 20, 0.3)]
)
def test_the_paper_recipe_is_as_published(machine, preset, steps, averaged, dropout):
    config, plan, step_tokens = plan_for(WMT14, machine, recipe="paper", preset=preset)
    assert config.vocab_size == 37_000 and 25_000 <= step_tokens < 25_010
    assert (plan.optimizer, plan.adam_beta1, plan.adam_beta2, plan.adam_epsilon) == ("adam", 0.9, 0.98, 1e-9)
    assert (plan.weight_decay, plan.max_grad_norm, plan.patience) == (0, 0, 0)
    assert (plan.max_steps, plan.warmup_steps, plan.average_count) == (steps, 4000, averaged)
    assert (plan.dropout, plan.label_smoothing) == (dropout, 0.1)
    assert not (plan.sampled_outputs or plan.mixes_lengths)
    assert not (plan.matches_cross_attention or plan.embeds_by_company)


def test_smaller_batches_keep_the_papers_step():
    _, plan, step_tokens = plan_for(WMT14, GPU, recipe="paper", batch_tokens=2500)
    assert (plan.gradient_accumulation_steps, step_tokens) == (10, 25_000)


@pytest.mark.parametrize(
    ("corpus", "machine", "minutes", "d_model"),
    [
        (MULTI30K, LAPTOP, 30, 128),
        (MULTI30K, GPU, None, 128),
        (WMT14, LAPTOP, 30, 128),
        (WMT14, GPU, None, 512),
    ],
)
def test_the_model_suits_the_corpus_and_the_time(corpus, machine, minutes, d_model):
    assert plan_for(corpus, machine, minutes)[0].d_model == d_model


def test_dropout_grows_with_the_epochs_and_falls_with_the_corpus():
    short, medium, long = (plan_for(MULTI30K, LAPTOP, minutes)[1].dropout for minutes in (2, 15, 60))
    assert short < medium < long
    assert plan_for(WMT14, CLUSTER, 600)[1].dropout < long


def test_text_that_is_seen_once_gets_no_dropout():
    assert plan_for(WMT14, LAPTOP, 120)[1].dropout == 0


def test_a_short_run_takes_smaller_batches_at_a_higher_rate():
    short, long = (plan_for(WMT14, LAPTOP, minutes, preset="tiny")[1] for minutes in (3, 60))
    assert short.batch_tokens < long.batch_tokens / 4 and short.learning_rate > long.learning_rate == 0.004


def test_only_a_cpu_samples_outputs_and_mixes_lengths():
    on_cpu, on_gpu = (plan_for(MULTI30K, machine, 30)[1] for machine in (LAPTOP, GPU))
    assert on_cpu.sampled_outputs and on_cpu.mixes_lengths
    assert not (on_gpu.sampled_outputs or on_gpu.mixes_lengths)
    assert not plan_for((2000, 29_000), LAPTOP)[1].sampled_outputs  # its whole vocabulary is as cheap


def test_only_a_corpus_that_is_seen_many_times_gets_both_directions_and_more_decay():
    small, large = (plan_for(corpus, LAPTOP, 30)[1] for corpus in (MULTI30K, WMT14))
    assert small.both_ways_share > large.both_ways_share == 0
    assert small.weight_decay > large.weight_decay == 0.1
    assert plan_for(MULTI30K, LAPTOP, 30, recipe="paper")[1].both_ways_share == 0


@pytest.mark.parametrize("corpus", [(2, 9), (2000, 29_000), MULTI30K, WMT14])
@pytest.mark.parametrize("machine", [LAPTOP, GPU, CLUSTER])
@pytest.mark.parametrize("minutes", [None, 0.01, 15])
def test_every_default_plan_is_sane(corpus, machine, minutes):
    config, plan, _ = plan_for(corpus, machine, minutes)
    assert 1000 <= config.vocab_size <= 32_000
    assert recipes.MAX_SENTENCE_TOKENS <= plan.batch_tokens <= Machine.batch_tokens
    assert (plan.max_steps is None) == (minutes is not None)
    assert 1 <= plan.warmup_steps <= (plan.max_steps or math.inf) / 4
    assert 0 < plan.learning_rate < 0.01 and 0 <= plan.dropout <= 0.4


def test_the_users_choices_stand():
    _, plan, _ = plan_for(MULTI30K, LAPTOP, max_steps=400, warmup_steps=0.25, eval_steps=7.0, dropout=0)
    assert (plan.max_steps, plan.warmup_steps, plan.eval_steps, plan.dropout) == (400, 100, 7, 0)


def test_the_parameter_estimate_is_close():
    config = VanillaTransformerConfig.from_preset("tiny", vocab_size=8000)
    real = VanillaTransformerForConditionalGeneration(config).num_parameters()
    assert recipes.count_parameters(config) == pytest.approx(real, rel=0.01)
