// Cuts matrix products and experts into tasks.
//
// A piece is a block of rows that meet the same weights. Pieces gather in a wave until their
// staged rows fill the scratch; the whole wave then goes through each phase on all threads.
#include <string.h>

#include "threads.h"
#include "variant.h"

enum { WAVE_PIECES = 128, WAVE_FLOATS = 1 << 20 };

// An expert's gate and up, or nothing, and then the weight whose product is the output.
typedef struct {
    const ExpertWork *expert;
    Weight last;
    ptrdiff_t rows;
    const float *x[BLOCK_ROWS];
    float *out[BLOCK_ROWS];
    // Where the staged inputs of each weight start in the scratch.
    ptrdiff_t gate_input, up_input, last_input;
    bool shares_input;  // with the piece before, which stages it
} Piece;

typedef struct {
    const Variant *variant;
    Activation activation;
    Piece pieces[WAVE_PIECES];
    ptrdiff_t count, floats;
    float *scratch;
    ptrdiff_t task_ends[WAVE_PIECES];  // of the running phase: where each piece's tasks end
} Wave;

// Too large for a small stack, and guarded by threads_enter.
static Wave shared_wave;

// Finds a task's piece, and makes `index` count from that piece's first task.
static const Piece *piece_of(const Wave *wave, ptrdiff_t *index) {
    ptrdiff_t low = 0, high = wave->count - 1;
    while (low < high) {
        ptrdiff_t middle = (low + high) / 2;
        if (*index < wave->task_ends[middle]) high = middle;
        else low = middle + 1;
    }
    if (low > 0) *index -= wave->task_ends[low - 1];
    return &wave->pieces[low];
}

static const Weight *first_weight(const Piece *piece) {
    return piece->expert ? &piece->expert->gate : &piece->last;
}

// Many rows need wide tasks, to reuse the activations while they are cached. Few rows need narrow
// ones, to keep the threads even. Both are whole groups, which is what `stage` needs.
static ptrdiff_t task_columns(const Piece *piece) {
    return piece->rows > DIRECT_ROWS ? BLOCK_COLUMNS : GROUP;
}

static void stage_row(const Wave *wave, const Weight *weight, const Piece *piece, ptrdiff_t row,
                      ptrdiff_t input) {
    for (ptrdiff_t start = 0; start < weight->inputs; start += CHUNK) {
        float *staged = wave->scratch + input + staged_offset(piece->rows, row, start);
        wave->variant->stage(weight->format, piece->x[row] + start,
                             least(CHUNK, weight->inputs - start), staged);
    }
}

static void stage_task(const void *context, ptrdiff_t row, int thread) {
    const Wave *wave = context;
    const Piece *piece = piece_of(wave, &row);
    if (!piece->expert) {
        stage_row(wave, &piece->last, piece, row, piece->last_input);
        return;
    }
    stage_row(wave, &piece->expert->gate, piece, row, piece->gate_input);
    if (piece->up_input != piece->gate_input)
        stage_row(wave, &piece->expert->up, piece, row, piece->up_input);
}

// The products of gate and up at [first, first + columns), where one weight has their rows in turn.
static void interleaved_products(const Wave *wave, const Piece *piece, ptrdiff_t first,
                                 ptrdiff_t columns, BlockRow *gate, BlockRow *up) {
    _Alignas(64) BlockRow both[BLOCK_ROWS];
    for (ptrdiff_t done = 0; done < columns; done += BLOCK_COLUMNS / 2) {
        ptrdiff_t pairs = least(BLOCK_COLUMNS / 2, columns - done);
        wave->variant->product(&piece->expert->gate, 2 * (first + done), 2 * pairs,
                               wave->scratch + piece->gate_input, piece->rows, both);
        for (ptrdiff_t row = 0; row < piece->rows; row++) {
            for (ptrdiff_t i = 0; i < pairs; i++)
                gate[row][done + i] = both[row][2 * i], up[row][done + i] = both[row][2 * i + 1];
        }
    }
}

static void hidden_task(const void *context, ptrdiff_t index, int thread) {
    const Wave *wave = context;
    const Variant *variant = wave->variant;
    const Piece *piece = piece_of(wave, &index);
    const ExpertWork *expert = piece->expert;
    ptrdiff_t width = expert->down.inputs, first = index * task_columns(piece);
    ptrdiff_t columns = least(task_columns(piece), width - first), rows = piece->rows;
    _Alignas(64) BlockRow gate[BLOCK_ROWS], up[BLOCK_ROWS];
    if (expert->interleaved) {
        interleaved_products(wave, piece, first, columns, gate, up);
    } else {
        const float *x = wave->scratch;
        variant->product(&expert->gate, first, columns, x + piece->gate_input, rows, gate);
        variant->product(&expert->up, first, columns, x + piece->up_input, rows, up);
    }
    for (ptrdiff_t row = 0; row < rows; row++) {
        float *hidden = wave->scratch + piece->last_input + staged_offset(rows, row, first);
        variant->glu(gate[row], up[row], gate[row], columns, wave->activation);
        variant->stage(piece->last.format, gate[row], columns, hidden);
    }
}

static void output_task(const void *context, ptrdiff_t index, int thread) {
    const Wave *wave = context;
    const Piece *piece = piece_of(wave, &index);
    ptrdiff_t first = index * task_columns(piece);
    ptrdiff_t columns = least(task_columns(piece), piece->last.outputs - first);
    _Alignas(64) BlockRow block[BLOCK_ROWS];
    wave->variant->product(&piece->last, first, columns, wave->scratch + piece->last_input,
                           piece->rows, block);
    for (ptrdiff_t row = 0; row < piece->rows; row++)
        memcpy(piece->out[row] + first, block[row], (size_t)columns * sizeof(float));
}

typedef enum { INPUT, HIDDEN, OUTPUT } Phase;

static void run_phase(Wave *wave, Phase phase) {
    static Task *const tasks[] = {stage_task, hidden_task, output_task};
    ptrdiff_t count = 0, work = 0;
    for (ptrdiff_t i = 0; i < wave->count; i++) {
        const Piece *piece = &wave->pieces[i];
        const Weight *weight = phase == OUTPUT ? &piece->last : first_weight(piece);
        if (phase == INPUT) {
            ptrdiff_t rows = piece->shares_input ? 0 : piece->rows;
            count += rows;
            work += rows * weight->inputs;
        } else if (phase == OUTPUT || piece->expert) {
            ptrdiff_t width = phase == OUTPUT ? piece->last.outputs : piece->last.inputs;
            count += ceil_div(width, task_columns(piece));
            work += piece->rows * weight->inputs * weight->outputs;
        }
        wave->task_ends[i] = count;
    }
    threads_run(tasks[phase], wave, count, work);
}

static bool flush(Wave *wave) {
    wave->scratch = threads_scratch(wave->floats);
    if (!wave->scratch) return false;
    run_phase(wave, INPUT);
    run_phase(wave, HIDDEN);
    run_phase(wave, OUTPUT);
    wave->count = wave->floats = 0;
    return true;
}

static ptrdiff_t reserve(Wave *wave, const Weight *weight, ptrdiff_t rows) {
    ptrdiff_t start = wave->floats;
    wave->floats += staged_floats(rows, weight->inputs);
    return start;
}

// Adds a piece for some of the `left` rows, and leaves its x, out and inputs to the caller.
static Piece *add_piece(Wave *wave, const ExpertWork *expert, const Weight *last, ptrdiff_t left) {
    if ((wave->count == WAVE_PIECES || wave->floats >= WAVE_FLOATS) && !flush(wave)) return NULL;
    Piece *piece = &wave->pieces[wave->count++];
    piece->expert = expert;
    piece->last = *last;
    // Even pieces: a small last one would read the weights again for little.
    piece->rows = ceil_div(left, ceil_div(left, BLOCK_ROWS));
    return piece;
}

// Once its x is filled. A matrix's parts, and one token's experts, all take the same rows.
static void place_inputs(Wave *wave, Piece *piece) {
    const Piece *before = wave->count > 1 ? piece - 1 : NULL;
    const ExpertWork *expert = piece->expert;
    bool is_mixed = expert && !expert->interleaved && expert->up.format != expert->gate.format;
    piece->shares_input = before && !is_mixed && before->rows == piece->rows &&
                          first_weight(before)->format == first_weight(piece)->format &&
                          memcmp(before->x, piece->x, (size_t)piece->rows * sizeof *piece->x) == 0;
    if (!expert) {
        piece->last_input =
            piece->shares_input ? before->last_input : reserve(wave, &piece->last, piece->rows);
        return;
    }
    piece->last_input = reserve(wave, &piece->last, piece->rows);
    piece->gate_input =
        piece->shares_input ? before->gate_input : reserve(wave, &expert->gate, piece->rows);
    piece->up_input = is_mixed ? reserve(wave, &expert->up, piece->rows) : piece->gate_input;
}

static bool add_product(Wave *wave, Strided x, const Weight *weight, Strided out, ptrdiff_t rows) {
    for (ptrdiff_t row = 0; row < rows;) {
        Piece *piece = add_piece(wave, NULL, weight, rows - row);
        if (!piece) return false;
        for (ptrdiff_t i = 0; i < piece->rows; i++, row++) {
            piece->x[i] = vector_at(x, row, 0);
            piece->out[i] = vector_at(out, row, 0);
        }
        place_inputs(wave, piece);
    }
    return true;
}

static Wave *begin(void) {
    threads_enter();
    shared_wave.variant = current_variant();
    shared_wave.count = shared_wave.floats = 0;
    return &shared_wave;
}

static bool end(bool succeeded) {
    threads_leave();
    return succeeded;
}

bool run_matmul(Strided x, const Part *parts, ptrdiff_t count, Strided out, ptrdiff_t rows) {
    Wave *wave = begin();
    for (const Part *part = parts; part < parts + count; part++) {
        Strided own = {out.data + part->first, out.outer};
        if (!add_product(wave, x, &part->weight, own, rows)) return end(false);
    }
    return end(flush(wave));
}

bool run_heads(Strided x, const Weight *weight, Strided out, ptrdiff_t rows, ptrdiff_t heads) {
    Wave *wave = begin();
    for (ptrdiff_t head = 0; head < heads; head++) {
        Weight own = *weight;
        own.data += head * weight->outputs * row_bytes(weight);
        Strided own_x = {vector_at(x, 0, head), x.outer};
        Strided own_out = {vector_at(out, 0, head), out.outer};
        if (!add_product(wave, own_x, &own, own_out, rows)) return end(false);
    }
    return end(flush(wave));
}

bool run_experts(Strided x, const ExpertWork *works, ptrdiff_t count, Strided out,
                 ptrdiff_t top_k, Activation activation) {
    Wave *wave = begin();
    wave->activation = activation;
    for (ptrdiff_t j = 0; j < count; j++) {
        const ExpertWork *work = &works[j];
        for (ptrdiff_t row = 0; row < work->rows;) {
            Piece *piece = add_piece(wave, work, &work->down, work->rows - row);
            if (!piece) return end(false);
            for (ptrdiff_t i = 0; i < piece->rows; i++, row++) {
                ptrdiff_t position = (ptrdiff_t)work->positions[row];
                piece->x[i] = vector_at(x, position / top_k, 0);
                piece->out[i] = vector_at(out, position / top_k, position % top_k);
            }
            place_inputs(wave, piece);
        }
    }
    return end(flush(wave));
}
