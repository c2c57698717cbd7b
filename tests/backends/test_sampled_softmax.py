import pytest
import torch
from toy_models import gradients, toy_batch, toy_model

from vanilla_transformer.backends.stand_ins.sampled_softmax import (
    chances_of_being_drawn,
    narrowed,
    sampling_outputs,
)

VOCABULARY = 600


def loss_and_gradient(model, chances):
    with sampling_outputs(chances):
        loss = model(**toy_batch(), num_items_in_batch=16).loss
    return loss.detach(), torch.cat([one.flatten() for one in gradients(model, loss).values()])


@pytest.mark.parametrize("output_bias", [False, True])
def test_the_sampled_loss_is_the_whole_one_on_average(output_bias):
    model = toy_model(vocab_size=VOCABULARY, label_smoothing=0.0, output_bias=output_bias).train()
    loss, gradient = loss_and_gradient(model, None)
    torch.testing.assert_close(loss_and_gradient(model, torch.ones(VOCABULARY)), (loss, gradient))
    chances = chances_of_being_drawn(torch.arange(VOCABULARY) + 50, 200)
    losses, drawn = map(
        torch.stack, zip(*(loss_and_gradient(model, chances) for _ in range(40)), strict=True)
    )
    assert losses.std() > 0.005 and abs(losses.mean() - loss) < 0.04
    noise = (drawn.var(dim=0).sum() / len(drawn)).sqrt()  # how far an unbiased mean is expected to be off
    assert (drawn.mean(dim=0) - gradient).norm() < 1.5 * noise < 0.2 * gradient.norm()


def test_a_sample_is_small_and_has_every_label_and_can_have_any_token():
    counts, labels = torch.tensor([10**6] + [9] * 4999 + [0] * 5000), torch.tensor([9999, 3, 3, 0])
    chances, weight = chances_of_being_drawn(counts, 500), torch.arange(10_000.0)[:, None]
    assert chances[0] == 1 > chances[1] > chances[-1] > 0
    with sampling_outputs(chances):
        rows, offsets, places = narrowed(weight, None, labels)
    assert 300 < len(rows) < 600
    assert rows[places, 0].tolist() == labels.tolist() and not offsets[places].any()


def test_logits_that_are_read_cover_the_whole_vocabulary():
    model = toy_model().train()
    whole = model(**toy_batch())
    with sampling_outputs(torch.full((37,), 0.1)):
        output = model(**toy_batch())
    assert output.logits.equal(whole.logits) and output.loss == whole.loss
