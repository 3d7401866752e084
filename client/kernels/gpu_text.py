"""The text of the GPU's product, which Metal and CUDA share apart from their dialects' lines."""

from typing import NamedTuple

from deltafin.client.kernels.formats import PACKED

BUFFERS = 28
"""Metal binds 31: these, the activations, the tasks and the output."""
FIELDS = 12  # A task, then the columns and the output's width. Metal copies under 8 elements.
LANES, OUTS = 32, 4
BUFFER_NAMES = [f"buffer{number}" for number in range(BUFFERS)]

METAL = """
const int lane = thread_position_in_grid.x, group = thread_position_in_grid.y;
const int index = thread_position_in_grid.z;
#define DEVICE device
#define SUM_LANES(value) value = simd_sum(value)
#define FLOAT(bits) as_type<float>((uint)(bits))
#define HALF(bits) (float)as_type<half>((ushort)(bits))
#define STREAMED(word) (*(word))
#define EVEN_BYTES(a, b) (((a) & 0x00ff00ffu) | ((b) << 8 & 0xff00ff00u))
#define ODD_BYTES(a, b) (((a) >> 8 & 0x00ff00ffu) | ((b) & 0xff00ff00u))
"""

CUDA = """
const int lane = threadIdx.x, group = blockIdx.y * blockDim.y + threadIdx.y;
const int index = blockIdx.z;
#define DEVICE
#define SUM_LANES(value) for (int by = 16; by; by /= 2) value += __shfl_xor_sync(~0u, value, by)
#define FLOAT(bits) __uint_as_float(bits)
#define EVEN_BYTES(a, b) __byte_perm(a, b, 0x6240)
#define ODD_BYTES(a, b) __byte_perm(a, b, 0x7351)
"""
# Packed rows are read in short runs, so on sm_80 and later each read asks for 256 bytes.
CUDA_FUNCTIONS = """
__device__ unsigned STREAMED(const unsigned* word) {
#if __CUDA_ARCH__ < 800
    return *word;
#else
    unsigned value;
    asm volatile("ld.global.L2::256B.u32 %0, [%1];" : "=r"(value) : "l"(word));
    return value;
#endif
}
__device__ float HALF(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}"""


class FormatText(NamedTuple):
    """A slot promises little alignment, so nothing wider than a word is read at once."""

    row: str
    """Gives the row `o` its STEP weights from `column` on. In the matrix that is element `at`."""
    start: str = ""
    """Runs once."""
    step: str = ""
    """Runs at each step, before the rows."""
    x_first: bool = False
    """Whether activations are loaded before `step`. That slows a format that does not branch."""
    scale: str = ""
    """Follows a finished sum."""
    steps: tuple[int, ...] = (4, 1)
    """What STEP can be. It is the first that divides the columns."""


# An H200 decodes no faster than it reads, so each instruction of a step counts. Words are fetched
# a step early, since the compiler moves no load across the search for misses. All lanes search at
# the same step, and never leave the side list.
_PACKED = FormatText(
    start="""
        const DEVICE unsigned* entries = (const DEVICE unsigned*)scales;
        const DEVICE unsigned* side = (const DEVICE unsigned*)(scales + task[5]);
        const unsigned lead = lane * STEP;
        const int is_late = lead >> 3 & 1;
        const unsigned word = lead / 32 * 12 + 8 + ((lead >> 2 & 1) | (lead >> 3 & 2));
        const DEVICE unsigned* words[OUTS];
        unsigned bases[OUTS], nexts[OUTS], soonest = 0;
        unsigned lows[OUTS], highs[OUTS], next_lows[OUTS], next_codes[OUTS];
        #define FETCH(column) if (column < columns) EACH(o, OUTS) { \\
            next_lows[o] = STREAMED(words[o] + (4 * is_late - 8)); \\
            next_codes[o] = STREAMED(words[o]), words[o] += 12 * STEP; \\
        }
        EACH(o, OUTS) {
            words[o] = (const DEVICE unsigned*)data + ROW(o) * ((columns + 31) / 32) * 12 + word;
            nexts[o] = entries[2 * ROW(o)];
            bases[o] = (entries[2 * ROW(o) + 1] & 127) * 0x01010101u;
        }
        FETCH(lane * STEP)""",
    step="""
        EACH(o, OUTS) {
            const unsigned codes = next_codes[o] >> 4 * is_late;
            highs[o] = ((codes & 0x07070707u) + bases[o]) | (codes & 0x08080808u) << 4;
            lows[o] = next_lows[o];
        }
        FETCH(column + LANES * STEP)
        const unsigned beyond = (unsigned)(column + (LANES - lane) * STEP) << 8;
        if (soonest < beyond) {
            soonest = ~0u;
            EACH(o, OUTS) {
                const DEVICE unsigned* entry = entries + 2 * ROW(o);
                const unsigned end = min(entry[0] + (entry[1] >> 8), (unsigned)task[6]);
                _Pragma("unroll 1") for (; nexts[o] < end; nexts[o]++) {
                    const unsigned miss = side[nexts[o]], bit = miss >> 5 & 24;
                    if (miss >= beyond) { soonest = min(soonest, miss); break; }
                    if ((miss >> 8) - column < (unsigned)STEP)
                        highs[o] = (highs[o] & ~(255u << bit)) | (miss & 255) << bit;
                }
            }
        }""",
    x_first=True,
    # Four weights at a time: `highs` has their high bytes, as `lows` has the others.
    row="""
        const unsigned even = EVEN_BYTES(lows[o], highs[o]), odd = ODD_BYTES(lows[o], highs[o]);
        EACH(s, STEP) {
            const int place = STEP == 4 ? s : column & 3;
            const unsigned pair = place & 1 ? odd : even;
            weights[o][s] = FLOAT(place & 2 ? pair & 0xffff0000u : pair << 16);
        }""",
)
SCALE_TYPES = "uint16", "float16", "float32", "uint8"
# For scales of any of those types, each for a block. `block_fields` makes the task's fields.
_BLOCKS = """
        const int down = task[5] & 255, across = task[5] >> 8 & 255, type = task[5] >> 16;
        const DEVICE unsigned short* halves = (const DEVICE unsigned short*)scales;
        #define SCALE_AT(n) (type == 0 ? FLOAT((unsigned)halves[n] << 16) \\
            : type == 1 ? HALF(halves[n]) \\
            : type == 2 ? FLOAT(((const DEVICE unsigned*)scales)[n]) \\
            : FLOAT(scales[n] ? (unsigned)scales[n] << 23 : 0x400000u))
        #define SCALE(o) SCALE_AT((ROW(o) >> down) * task[6] + (column >> across))
"""
# The low bytes of a word's halves are codes. Each becomes a float16 of 2^-8 of its value, or NaN.
_E4M3 = """
        #define E4M3(word) (((word) & 0x7f007fu) << 7 | ((word) & 0x800080u) << 8 \\
            | ((((word) & 0x7f007fu) + 0x10001u) & 0x800080u) << 7)
"""
# A code's bits, moved into a float16, stand for 2^-14 of its value.
_E2M1 = """
        const unsigned codes = ((const DEVICE unsigned*)data)[at / 8];
        EACH(s, STEP) {
            const unsigned code = codes >> 4 * s;
            weights[o][s] = HALF((code & 7) << 9 | (code & 8) << 12) * scale;
        }"""
_HALVES = "((const DEVICE unsigned short*)data)[at + s]"
DECODERS = {
    "bf16": FormatText(f"EACH(s, STEP) weights[o][s] = FLOAT((unsigned){_HALVES} << 16);"),
    "f16": FormatText(f"EACH(s, STEP) weights[o][s] = HALF({_HALVES});"),
    "int8": FormatText(
        "EACH(s, STEP) weights[o][s] = (float)((int)(data[at + s] ^ 128) - 128);",
        scale=" * HALF(((const DEVICE unsigned short*)scales)[first + o])",
    ),
    "mxfp4": FormatText(
        """
        const unsigned power = scales[at / 32];
        const float scale = FLOAT(power ? power << 23 : 0x400000u) * 16384.0f;"""
        + _E2M1,
        steps=(8,),
    ),
    "nvfp4": FormatText(
        "const float scale = HALF(E4M3((unsigned)scales[at / 16])) * 4194304.0f;" + _E2M1,
        start=_E4M3,
        steps=(8,),
    ),
    "fp8": FormatText(
        """
        const float scale = SCALE(o) * 256.0f;
        EACH(s, STEP) {
            const unsigned codes =
                STEP == 1 ? (unsigned)data[at] : ((const DEVICE unsigned*)data)[at / 4 + s / 4];
            weights[o][s] = HALF(E4M3(codes >> 8 * (s & 1)) >> 8 * (s & 2)) * scale;
        }""",
        start=_BLOCKS + _E4M3,
        steps=(8, 1),
    ),
    "int4": FormatText(
        """
        const unsigned codes = ((const DEVICE unsigned*)data)[at / 8];
        const float scale = SCALE(o);
        EACH(s, STEP) weights[o][s] = (float)((int)(codes >> 4 * s & 15) - 8) * scale;""",
        start=_BLOCKS,
        steps=(8,),
    ),
    PACKED: _PACKED,
}

# The lanes of a group share the columns, and make OUTS outputs for ROWS rows. A tile that
# overhangs repeats its first row.
HEAD = """
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < count; index++)
#define ROW(o) (unsigned)(first + (first + o < outs ? o : 0))
const auto task = tasks + index * FIELDS;
const int outs = task[4], rows = task[8], columns = task[10], width = task[11];
const int first = group * OUTS;
if (first >= outs) return;
const DEVICE unsigned char* data = BUFFER(task[0]) + task[1];
const DEVICE unsigned char* scales = BUFFER(task[2]) + task[3];
float weights[OUTS][STEP];
"""
BODY = """
#define OWN(r) (r < rows ? r : 0)
const auto own_x = x + (size_t)task[7] * columns;
float sums[ROWS][OUTS];
EACH(r, ROWS) EACH(o, OUTS) sums[r][o] = 0.0f;
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    float values[ROWS][STEP];
    if (X_FIRST) EACH(r, ROWS) EACH(s, STEP) values[r][s] = (own_x + OWN(r) * columns)[column + s];
    DECODE
    EACH(r, ROWS) EACH(s, STEP) {
        const float value = X_FIRST ? values[r][s] : own_x[OWN(r) * columns + column + s];
        EACH(o, OUTS) sums[r][o] = fma(value, weights[o][s], sums[r][o]);
    }
}
EACH(r, ROWS) EACH(o, OUTS) {
    SUM_LANES(sums[r][o]);
    if (lane == 0 && r < rows && first + o < outs)
        y[task[9] + r * width + first + o] = sums[r][o] ROW_SCALE;
}
"""
# In place of BODY, for more rows than it takes: the output is the matrix itself.
WIDENING = """
for (int column = lane * STEP; column < columns; column += LANES * STEP) {
    DECODE
    EACH(o, OUTS) EACH(s, STEP)
        if (first + o < outs) y[(size_t)(first + o) * columns + column + s] = weights[o][s];
}
"""


class Variant(NamedTuple):
    """What is compiled separately. All variants of one `step` give a row the same bits."""

    format: str
    rows: int
    """0 for the kernel that only widens the matrix."""
    step: int

    @property
    def name(self) -> str:
        return f"{self.format}_{self.rows}_{self.step}"

    def text(self, dialect: str) -> str:
        *others, last = BUFFER_NAMES
        choices = "".join(f"n == {number} ? {name} : " for number, name in enumerate(others))
        decoder = DECODERS[self.format]
        sizes = f"ROWS = {self.rows}, STEP = {self.step}, {LANES=}, {OUTS=}, {FIELDS=}"
        start = f"enum {{ {sizes}, X_FIRST = {decoder.x_first:d} }};\n"
        start += f"#define BUFFER(n) ({choices}{last})\n"
        rows = f"EACH(o, OUTS) {{ const unsigned at = ROW(o) * columns + column; {decoder.row} }}"
        body = (BODY if self.rows else WIDENING).replace("DECODE", decoder.step + rows)
        return start + dialect + HEAD + decoder.start + body.replace(" ROW_SCALE", decoder.scale)
