"""A Triton kernel: a layer's attention for a whole step, read in place from the slot cache.

torch's own kernels need each sequence's keys in one run or in large pages, and ours may be in any
slots. The work is cut into *tiles*: a few consecutive queries of one sequence. Heads that share a
key head are more *lines* of one product, so that each key is read once for all of them.
"""

import triton
import triton.language as tl

STAGES = 2  # blocks of keys in flight. More would not fit the shared memory of smaller GPUs.
FEW_LINES = 16  # the least that a product takes
BLOCK_BYTES = 16 << 10  # of queries, of keys or of values. It keeps a program in shared memory.


def block_sizes(lines: int, width: int, itemsize: int) -> dict[str, int]:
    """The kernel's constants that only set its speed. `lines` is the most that a tile has."""
    padded = max(16, triton.next_power_of_2(width))
    block = min(64, max(FEW_LINES, BLOCK_BYTES // (padded * itemsize)))
    return {"PADDED": padded, "KEYS": block, "LINES": FEW_LINES if lines <= FEW_LINES else block}


@triton.jit  # type: ignore[untyped-decorator]
def attend(
    query: tl.tensor,  # [rows, HEADS, WIDTH], and so is the output
    cache: tl.tensor,  # [slots, keys or values, KV_HEADS, WIDTH]
    output: tl.tensor,
    tiles: tl.tensor,  # each one's first row, count of rows, first position and place in `table`
    table: tl.tensor,  # the slots of all the sequences, one after another
    sinks: tl.tensor,  # [HEADS], if SINKS
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    SINKS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """The grid is [tiles, key heads, blocks of a tile's lines]."""
    tile = tiles + 4 * tl.program_id(0)
    first_row = tl.load(tile)
    count = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    slots = table + tl.load(tile + 3)
    kv_head = tl.program_id(1)
    repeats = HEADS // KV_HEADS
    first_line = tl.program_id(2) * LINES
    if first_line >= count * repeats:
        return

    lines = first_line + tl.arange(0, LINES)
    tokens = lines // repeats
    heads = kv_head * repeats + lines % repeats
    positions = first_position + tokens
    columns = tl.arange(0, PADDED)
    in_width = columns[None, :] < WIDTH
    places = ((first_row + tokens) * HEADS + heads)[:, None] * WIDTH + columns[None, :]
    is_query = (tokens < count)[:, None] & in_width
    queries = tl.load(query + places, is_query, 0.0)

    # The softmax is taken block by block: sums are kept relative to the highest score so far.
    # A line may see nothing of a block, so a hidden score is finite.
    highest = tl.full((LINES,), -1e30, tl.float32)
    mass = tl.full((LINES,), 0.0, tl.float32)
    if SINKS:
        highest = tl.load(sinks + heads).to(tl.float32)
        mass += 1.0
    total = tl.full((LINES, PADDED), 0.0, tl.float32)
    start = 0
    if WINDOW:
        start = tl.maximum(0, first_position + first_line // repeats - WINDOW + 1)
    end = first_position + tl.minimum(count, (first_line + LINES - 1) // repeats + 1)
    for block in range(start, end, KEYS):
        key_positions = block + tl.arange(0, KEYS)
        is_key = key_positions < end
        slot = tl.load(slots + key_positions, is_key, 0).to(tl.int64)
        key_places = cache + (slot * 2 * KV_HEADS + kv_head)[:, None] * WIDTH + columns[None, :]
        keys = tl.load(key_places, is_key[:, None] & in_width, 0.0)
        values = tl.load(key_places + KV_HEADS * WIDTH, is_key[:, None] & in_width, 0.0)
        # By default, float32 would be multiplied with only 10 bits of each number.
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        behind = positions[:, None] - key_positions[None, :]
        seen = behind >= 0
        if WINDOW:
            seen = seen & (behind < WINDOW)
        scores = tl.where(seen, scores, -1e30)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        fade = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        mass = mass * fade + tl.sum(weights, 1)
        total = total * fade[:, None]
        total += tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        highest = new_highest
    tl.store(output + places, (total / mass[:, None]).to(queries.dtype), is_query)
