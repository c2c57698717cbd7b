"""Attention over packed rows, in which each query attends to one span of the keys' rows.

A sentence and a causal mask are both spans, so there is no mask and no padding. A tile holds the rows of
several short sentences. The number of rows is a multiple of the tile's.
"""

import triton
import triton.language as tl

from vanilla_transformer.backends.gpu.kernels.token_rows import add_column_sums

LOWEST = tl.constexpr(-1e30)  # finite, so that a query without keys gets zeros and not NaN


@triton.jit(do_not_specialize=["count", "capacity", "length", "vocabulary"], debug=True)
def describe_rows(
    table: tl.tensor,
    ids: tl.tensor,
    cells: tl.tensor,
    starts: tl.tensor,
    other_starts: tl.tensor,
    count: tl.tensor,
    capacity: tl.tensor,
    length: tl.tensor,
    vocabulary: tl.tensor,
    IS_SOURCE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Fills the fields of `operations.Rows` from a packed `Layout`. A spare row is all zeros."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_real = rows < count
    cell = tl.load(cells + rows, is_real, 0)
    token, sentence = tl.load(ids + cell, is_real, 0), cell // length
    tl.device_assert((token >= 0) & (token < vocabulary), "a token id lies outside the vocabulary")
    first, stop = tl.load(starts + sentence, is_real, 0), tl.load(starts + sentence + 1, is_real, 0)
    if IS_SOURCE:  # which may be padded on the left
        position, key_stop, query_first = cell - tl.load(cells + first, is_real, 0), stop, first
    else:
        position, key_stop, query_first = cell % length, tl.where(is_real, rows + 1, 0), rows * is_real
    other_first = tl.load(other_starts + sentence, is_real, 0)
    other_stop = tl.load(other_starts + sentence + 1, is_real, 0)
    fields = token, position, first, key_stop, query_first, stop, other_first, other_stop
    for field in tl.static_range(8):
        tl.store(table + field * capacity + rows, fields[field])


@triton.jit
def of_head(
    rows: tl.tensor, head: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr
) -> tuple:
    """The places of one head's values, [rows, D], and which of the D columns it has."""
    columns = tl.arange(0, D)[None, :]
    return rows[:, None].to(tl.int64) * STRIDE + (head * SIZE + columns), columns < SIZE


@triton.jit
def load_head(
    x: tl.tensor,
    rows: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    places, is_column = of_head(rows, head, STRIDE, SIZE, D)
    return tl.load(x + places, (rows[:, None] < stop) & is_column, 0.0)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def take_in(
    scores: tl.tensor, values: tl.tensor, highest: tl.tensor, total: tl.tensor, out: tl.tensor
) -> tuple:
    """One more tile of keys in a running softmax (Milakov and Gimelshein 2018)."""
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
    return higher, total * fading + tl.sum(weights, 1), out * fading[:, None] + product(weights, values)


@triton.jit
def _own_tile(firsts: tl.tensor, stops: tl.tensor, HEADS: tl.constexpr, TILE: tl.constexpr) -> tuple:
    """A head, some rows, each one's span of the other side's rows, and the span that holds them all."""
    rows = tl.program_id(0) // HEADS * TILE + tl.arange(0, TILE)
    first, stop = tl.load(firsts + rows), tl.load(stops + rows)
    end = tl.max(stop)
    return tl.program_id(0) % HEADS, rows, first, stop, tl.min(tl.where(first < stop, first, end)), end


@triton.jit
def _scores(
    own: tl.tensor, other: tl.tensor, others: tl.tensor, first: tl.tensor, stop: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    is_in_span = (first[:, None] <= others[None, :]) & (others[None, :] < stop[:, None])
    return tl.where(is_in_span, product(own, tl.trans(other)) * scale, -float("inf"))


@triton.jit
def attend(
    out: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D_K: tl.constexpr,
    D_V: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    head, rows, first, stop, start, end = _own_tile(firsts, stops, HEADS, TILE)
    places, is_column = of_head(rows, head, QUERY_STRIDE, D_K, D)
    q = tl.load(queries + places, is_column, 0.0)
    highest, total = tl.full((TILE,), LOWEST, tl.float32), tl.zeros((TILE,), tl.float32)
    gathered = tl.zeros((TILE, D), tl.float32)
    for next_key in range(start, end, STEP):
        others = next_key + tl.arange(0, STEP)
        k = load_head(keys, others, end, head, KEY_STRIDE, D_K, D)
        v = load_head(values, others, end, head, KEY_STRIDE, D_V, D)
        scores = _scores(q, k, others, first, stop, scale)
        highest, total, gathered = take_in(scores, v, highest, total, gathered)
    total = tl.where(total == 0, 1.0, total)
    places, is_column = of_head(rows, head, HEADS * D_V, D_V, D)
    tl.store(out + places, gathered / total[:, None], is_column)
    tl.store(log_sums + rows * HEADS + head, highest + tl.log(total))


@triton.jit
def attend_backward_to_queries(
    for_queries: tl.tensor,
    for_bias: tl.tensor,
    baselines: tl.tensor,
    gradient: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D_K: tl.constexpr,
    D_V: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also stores each query's baseline: the weighted mean of its weights' gradients."""
    head, rows, first, stop, start, end = _own_tile(firsts, stops, HEADS, TILE)
    out_places, is_column = of_head(rows, head, HEADS * D_V, D_V, D)
    for_out = tl.load(gradient + out_places, is_column, 0.0)
    baseline = tl.sum(for_out.to(tl.float32) * tl.load(out + out_places, is_column, 0.0).to(tl.float32), 1)
    tl.store(baselines + rows * HEADS + head, baseline)
    places, is_column = of_head(rows, head, QUERY_STRIDE, D_K, D)
    q, log_sum = tl.load(queries + places, is_column, 0.0), tl.load(log_sums + rows * HEADS + head)
    for_q = tl.zeros((TILE, D), tl.float32)
    for next_key in range(start, end, STEP):
        others = next_key + tl.arange(0, STEP)
        k = load_head(keys, others, end, head, KEY_STRIDE, D_K, D)
        v = load_head(values, others, end, head, KEY_STRIDE, D_V, D)
        weights = tl.exp(_scores(q, k, others, first, stop, scale) - log_sum[:, None])
        for_q += product(weights * (product(for_out, tl.trans(v)) - baseline[:, None]), k)
    for_q *= scale
    tl.store(for_queries + places, for_q, is_column)
    add_column_sums(for_bias + head * D_K, for_q, tl.arange(0, D)[None, :], D_K)


@triton.jit
def attend_backward_to_keys(
    for_keys: tl.tensor,
    for_values: tl.tensor,
    for_value_bias: tl.tensor,
    baselines: tl.tensor,
    gradient: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    firsts: tl.tensor,
    stops: tl.tensor,
    scale: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    D_K: tl.constexpr,
    D_V: tl.constexpr,
    D: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Here a span holds the queries that attend to a key. The keys' bias has no gradient, as the softmax
    ignores what is added to all of a query's scores.
    """
    head, rows, first, stop, start, end = _own_tile(firsts, stops, HEADS, TILE)
    key_places, is_key_column = of_head(rows, head, KEY_STRIDE, D_K, D)
    value_places, is_value_column = of_head(rows, head, KEY_STRIDE, D_V, D)
    k, v = (
        tl.load(keys + key_places, is_key_column, 0.0),
        tl.load(values + value_places, is_value_column, 0.0),
    )
    for_k, for_v = tl.zeros((TILE, D), tl.float32), tl.zeros((TILE, D), tl.float32)
    for next_query in range(start, end, STEP):
        others = next_query + tl.arange(0, STEP)
        q = load_head(queries, others, end, head, QUERY_STRIDE, D_K, D)
        for_out = load_head(gradient, others, end, head, HEADS * D_V, D_V, D)
        log_sum = tl.load(log_sums + others * HEADS + head, others < end, 0.0)
        baseline = tl.load(baselines + others * HEADS + head, others < end, 0.0)
        weights = tl.exp(_scores(k, q, others, first, stop, scale) - log_sum[None, :])  # [keys, queries]
        for_v += product(weights, for_out)
        for_k += product(weights * (product(v, tl.trans(for_out)) - baseline[None, :]), q)
    tl.store(for_keys + key_places, for_k * scale, is_key_column)
    tl.store(for_values + value_places, for_v, is_value_column)
    add_column_sums(for_value_bias + head * D_V, for_v, tl.arange(0, D)[None, :], D_V)
