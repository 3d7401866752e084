"""How many bytes a model's activations and caches take."""

from dataclasses import dataclass

ROUTE = 24
"""For each chosen expert: its id and weight, and the copies that go to the daemon."""


SPARSE_BLOCK = 96 << 20
"""What a block of sparse attention's rows may take, unless a single row needs more."""
LIVE_BLOCKS = 2
"""A GPU frees a block's arrays only while it works on the next."""


@dataclass(frozen=True)
class SparseRow:
    """What sparse attention holds for each row of a block, in bytes."""

    per_position: int = 0
    chosen: int = 0

    @classmethod
    def of(cls, index_heads: int, top_k: int, heads: int, latent: int) -> "SparseRow":
        """As MLX has it, which is the most: each index head's scores before and after the clamp,
        and a sort's buffers; then copies of the chosen latents, and three of their scores."""
        chosen = top_k * (latent + 3 * heads) + 3 * heads * latent
        return cls(4 * (2 * index_heads + 8), 4 * chosen)

    def size(self, positions: int) -> int:
        return self.chosen + positions * self.per_position

    def block_rows(self, positions: int) -> int:
        return max(1, SPARSE_BLOCK // self.size(positions))

    def block(self, positions: int, rows: int) -> int:
        """The most that blocks take at once, up to that many positions."""
        size = self.size(positions)
        return min(rows * size, LIVE_BLOCKS * max(size, SPARSE_BLOCK))


@dataclass(frozen=True)
class Footprint:
    """A family's upper estimate of its activations and caches, in bytes."""

    state: int
    per_position: int
    per_row: int
    per_score: int = 0
    """For each pair of a row and a position, where attention makes the whole matrix."""
    per_draft: int = 0
    """Beyond `per_row`: a drafted row's logits, and what it takes to undo the row."""
    residual: int = 0
    """One row of the residual stream. This and the next two are for a prompt that goes whole."""
    waiting: int = 0
    """What a row has between the chunks of a layer, and may keep in a file."""
    routed: int = 0
    """And what it must keep in memory: its routes, and its experts' input on host and GPU."""
    spare: int = 256
    """The positions that a short KV cache may have unused."""
    sparse: SparseRow = SparseRow()

    def working(self, positions: int, rows: int) -> int:
        # A pass keeps the state before it, beside the one that it makes.
        caches = 2 * self.state + (positions + max(self.spare, positions // 8)) * self.per_position
        block = self.sparse.block(positions, rows)
        return caches + block + rows * (self.per_row + positions * self.per_score)

    def rows_within(self, room: int, positions: int) -> int:
        room -= self.working(positions, 0)
        row, sparse = self.per_row + positions * self.per_score, self.sparse.size(positions)
        # The rows fit either all at once, or beside full blocks.
        return max(room // (row + sparse), (room - LIVE_BLOCKS * max(sparse, SPARSE_BLOCK)) // row)


@dataclass(frozen=True)
class Claim:
    """Bytes beside those of the sequence that is being planned for."""

    size: int = 0
    in_use: int = 0
    """The part that is allocated by now."""
    is_long: bool = False
    """Whether a prompt among them goes whole, and so has a layer's experts read far ahead."""
    disk: int = 0
    """Of the files in which such prompts' rows wait."""
    chunked: int = 0
    """How many prompts have several chunks to go, and could share their passes."""

    def __add__(self, other: "Claim") -> "Claim":
        return Claim(
            self.size + other.size,
            self.in_use + other.in_use,
            self.is_long or other.is_long,
            self.disk + other.disk,
            self.chunked + other.chunked,
        )


ALONE = Claim()
