"""Kernels that treat each token's row alone: embeddings, add-and-norm, ReLU and the loss."""

import triton
import triton.language as tl


@triton.jit
def _tile(number: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """Its rows, its columns, and the place of each of its values."""
    rows, columns = number * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    return rows[:, None], columns, rows[:, None].to(tl.int64) * WIDTH + columns


@triton.jit
def _dropout(x: tl.tensor, places: tl.tensor, seed: tl.tensor, rate: tl.tensor) -> tl.tensor:
    """The mask is a hash of the place (MurmurHash3's last step), so the backward pass needs no copy of it.

    Triton's own generator would take longer than reading and writing the rows.
    """
    bits = places.to(tl.uint32) + seed.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return tl.where((bits >> 8).to(tl.float32) >= rate * 2**24, x * (1 / (1 - rate)), 0.0)


@triton.jit
def _normalized(x: tl.tensor, is_column: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    centred = tl.where(is_column, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + epsilon)
    return centred * inverse_deviation, inverse_deviation


@triton.jit(do_not_specialize=["count", "site"])
def embed(
    out: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    token_table: tl.tensor,
    position_table: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    seeds: tl.tensor,
    site: tl.tensor,
    rate: tl.tensor,
    DROPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, places = _tile(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    token, position = tl.load(ids + rows, rows < count, 0), tl.load(positions + rows, rows < count, 0)
    x = tl.load(token_table + token.to(tl.int64) * WIDTH + columns, inside).to(tl.float32) * scale
    x += tl.load(position_table + position * WIDTH + columns, inside).to(tl.float32)
    if DROPS:
        x = _dropout(x, places, tl.load(seeds + site), rate)
    tl.store(out + places, x, inside)


@triton.jit(do_not_specialize=["count", "site", "frozen_id"])
def embed_backward(
    gradient: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    for_tokens: tl.tensor,
    for_positions: tl.tensor,
    scale: tl.tensor,
    frozen_id: tl.tensor,
    count: tl.tensor,
    seeds: tl.tensor,
    site: tl.tensor,
    rate: tl.tensor,
    DROPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, places = _tile(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    for_x = tl.load(gradient + places, inside, 0.0).to(tl.float32)
    if DROPS:
        for_x = _dropout(for_x, places, tl.load(seeds + site), rate)
    # The spare rows of a batch all hold one token, and would queue up to add nothing to it.
    inside &= tl.max(tl.where(for_x == 0, 0, 1), 1, keep_dims=True) > 0
    token = tl.load(ids + rows, rows < count, 0).to(tl.int64)
    tl.atomic_add(
        for_tokens + token * WIDTH + columns, for_x * scale, inside & (token != frozen_id), "relaxed"
    )
    if for_positions is not None:
        position = tl.load(positions + rows, rows < count, 0)
        tl.atomic_add(for_positions + position * WIDTH + columns, for_x, inside, "relaxed")


@triton.jit(do_not_specialize=["count", "site"])
def add_norm(
    out: tl.tensor,
    x: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    seeds: tl.tensor,
    site: tl.tensor,
    rate: tl.tensor,
    DROPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In training, which has seeds, the sum takes the place of `update`, for the backward pass."""
    rows, columns, places = _tile(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    inside = (rows < count) & (columns < WIDTH)
    total = tl.load(update + places, inside, 0.0).to(tl.float32)
    if DROPS:
        total = _dropout(total, places, tl.load(seeds + site), rate)
    total += tl.load(x + places, inside, 0.0).to(tl.float32)
    if seeds is not None:
        tl.store(update + places, total, inside)
    normal, _ = _normalized(total, columns < WIDTH, epsilon, WIDTH)
    normal *= tl.load(gain + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + places, normal + tl.load(bias + columns, columns < WIDTH).to(tl.float32), inside)


@triton.jit(do_not_specialize=["count", "site"])
def add_norm_backward(
    for_x: tl.tensor,
    for_update: tl.tensor,
    for_gain: tl.tensor,
    for_bias: tl.tensor,
    for_update_bias: tl.tensor,
    gradient: tl.tensor,
    total: tl.tensor,
    gain: tl.tensor,
    epsilon: tl.tensor,
    count: tl.tensor,
    seeds: tl.tensor,
    site: tl.tensor,
    rate: tl.tensor,
    DROPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Also the gradient of the bias that `update` came from. A program sums many tiles before it adds."""
    columns = tl.arange(0, COLUMNS)[None, :]
    gains = tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    gain_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    update_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for number in range(tl.program_id(0), tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows, _, places = _tile(number, WIDTH, ROWS, COLUMNS)
        inside = (rows < count) & (columns < WIDTH)
        for_out = tl.load(gradient + places, inside, 0.0).to(tl.float32)
        summed = tl.load(total + places, inside, 0.0).to(tl.float32)
        normal, inverse_deviation = _normalized(summed, columns < WIDTH, epsilon, WIDTH)
        gain_sums += for_out * normal
        bias_sums += for_out
        for_normal = for_out * gains
        shared = tl.sum(for_normal, 1, keep_dims=True) + normal * tl.sum(
            for_normal * normal, 1, keep_dims=True
        )
        for_total = (for_normal - shared / WIDTH) * inverse_deviation
        tl.store(for_x + places, for_total, inside)
        if DROPS:
            for_total = _dropout(for_total, places, tl.load(seeds + site), rate)
            tl.store(for_update + places, for_total, inside)
        update_sums += for_total
    add_column_sums(for_gain, gain_sums, columns, WIDTH)
    add_column_sums(for_bias, bias_sums, columns, WIDTH)
    add_column_sums(for_update_bias, update_sums, columns, WIDTH)


@triton.jit
def add_column_sums(sums: tl.tensor, x: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.atomic_add(sums + columns, tl.sum(x, 0, keep_dims=True), columns < WIDTH, "relaxed")


@triton.jit(do_not_specialize=["count"])
def relu_backward(
    gradient: tl.tensor,
    for_bias: tl.tensor,
    hidden: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """In place. The grid's first axis divides the columns."""
    first = tl.program_id(0) * COLUMNS
    columns, sums = first + tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
    for number in range(tl.program_id(1), tl.cdiv(count, ROWS), tl.num_programs(1)):
        rows, _, places = _tile(number, WIDTH, ROWS, COLUMNS)
        inside = (rows < count) & (columns < WIDTH)
        is_open = tl.load(hidden + first + places, inside, 0.0) > 0
        passed = tl.where(is_open, tl.load(gradient + first + places, inside, 0.0), 0.0)
        tl.store(gradient + first + places, passed, inside)
        sums += passed.to(tl.float32)
    add_column_sums(for_bias, sums, columns, WIDTH)


@triton.jit(debug=True)  # for the assertion
def loss_and_gradient(
    losses: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    smoothing: tl.tensor,
    IGNORED: tl.constexpr,
    VOCABULARY: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One row's smoothed cross-entropy. Its gradient takes the place of the logits."""
    row = logits + tl.program_id(0).to(tl.int64) * WIDTH
    label = tl.load(labels + tl.program_id(0)).to(tl.int32)
    counts = label != IGNORED
    tl.device_assert((label == IGNORED) | ((label >= 0) & (label < VOCABULARY)), "a label is no token id")
    labelled = tl.load(row + label, counts, 0.0).to(tl.float32)
    highest, exponentials = -1e30, 0.0
    sums = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        x = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
        sums += tl.where(columns < VOCABULARY, x, 0.0)
        x = tl.where(columns < VOCABULARY, x, -float("inf"))
        higher = tl.maximum(highest, tl.max(x))
        exponentials = exponentials * tl.exp(highest - higher) + tl.sum(tl.exp(x - higher))
        highest = higher
    log_sum = highest + tl.log(exponentials)
    loss = log_sum - (1 - smoothing) * labelled
    loss -= tl.where(smoothing > 0, smoothing * tl.sum(sums) / VOCABULARY, 0.0)  # a logit may be -inf
    tl.store(losses + tl.program_id(0), tl.where(counts, loss, 0.0))
    tl.debug_barrier()
    for first in range(0, WIDTH, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        x = tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)
        wanted = smoothing / VOCABULARY + tl.where(columns == label, 1 - smoothing, 0.0)
        gradient = tl.where(counts & (columns < VOCABULARY), tl.exp(x - log_sum) - wanted, 0.0)
        tl.store(row + columns, gradient, columns < WIDTH)
