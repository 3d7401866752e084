// Cuts the operations that read no weight matrix into tasks.
#include <string.h>

#include "threads.h"
#include "variant.h"

enum {
    SPAN = 1024,          // floats in an elementwise task
    INDEX_SPAN = 2048,    // positions in a task of the indexer
    RANK_WORK = 64,       // ranking a score costs about this many multiply-adds
    ACTIVATION_WORK = 16  // an activation costs about this many multiply-adds
};

typedef struct {
    const Variant *variant;
    const void *arguments;
    float *scratch;
    ptrdiff_t scratch_floats;  // for each thread
} Call;

static bool run(Task *task, const void *arguments, ptrdiff_t count, ptrdiff_t work,
                ptrdiff_t scratch_floats) {
    threads_enter();
    float *scratch = threads_scratch(scratch_floats * threads_limit());
    Call call = {current_variant(), arguments, scratch, scratch_floats};
    if (scratch) threads_run(task, &call, count, work);
    threads_leave();
    return scratch != NULL;
}

static float *scratch_of(const Call *call, int thread) {
    return call->scratch + thread * call->scratch_floats;
}

typedef struct {
    const float *gate, *up;
    float *out;
    ptrdiff_t count;
    Activation activation;
} Glu;

static void glu_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const Glu *g = call->arguments;
    ptrdiff_t first = index * SPAN;
    call->variant->glu(g->gate + first, g->up + first, g->out + first,
                       least(SPAN, g->count - first), g->activation);
}

bool run_glu(const float *gate, const float *up, float *out, ptrdiff_t count,
             Activation activation) {
    Glu glu = {gate, up, out, count, activation};
    return run(glu_task, &glu, ceil_div(count, SPAN), count * ACTIVATION_WORK, 0);
}

static void mix_task(const void *context, ptrdiff_t row, int thread) {
    const Call *call = context;
    call->variant->mix(call->arguments, row);
}

bool run_mix(const Mixture *m) {
    return run(mix_task, m, m->rows, m->rows * m->top_k * m->width, 0);
}

typedef struct {
    const Attention *attention;
    ptrdiff_t queries, block, blocks;  // in each group
    const int64_t *chosen;
} AttentionPlan;

static void attend_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const AttentionPlan *plan = call->arguments;
    // Late queries see the most keys. They go first, so that the last tasks are short.
    ptrdiff_t first = (plan->blocks - 1 - index % plan->blocks) * plan->block;
    call->variant->attend(plan->attention, NULL, index / plan->blocks, first,
                          least(plan->block, plan->queries - first), scratch_of(call, thread));
}

static AttentionPlan plan_attention(const Attention *a, ptrdiff_t groups, ptrdiff_t queries) {
    // Large blocks read the keys less often, but every thread needs some. Six fills any tile.
    ptrdiff_t wanted = ceil_div(2 * threads_count(), groups);
    ptrdiff_t block = least(QUERY_BLOCK, round_up(ceil_div(queries, wanted), 6));
    return (AttentionPlan){a, queries, block, ceil_div(queries, block), NULL};
}

bool run_attend(const Attention *a) {
    if (a->rows * a->heads == 0) return true;
    AttentionPlan plan = plan_attention(a, a->groups, a->rows * (a->heads / a->groups));
    ptrdiff_t work = a->rows * a->heads * a->length * (a->key_width + a->value_width);
    return run(attend_task, &plan, a->groups * plan.blocks, work, attend_scratch(a));
}

// Only the heads of one row share their keys, so each row is an attention of its own.
static void attend_chosen_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const AttentionPlan *plan = call->arguments;
    ptrdiff_t row = index / plan->blocks, first = index % plan->blocks * plan->block;
    Attention one = *plan->attention;
    one.q.data = vector_at(one.q, row, 0), one.out.data = vector_at(one.out, row, 0);
    call->variant->attend(&one, plan->chosen + row * one.length, 0, first,
                          least(plan->block, plan->queries - first), scratch_of(call, thread));
}

bool run_attend_chosen(const Attention *a, const int64_t *chosen, ptrdiff_t count) {
    if (a->rows * a->heads == 0) return true;
    Attention each = *a;
    each.rows = 1, each.length = count;
    AttentionPlan plan = plan_attention(&each, a->rows, a->heads);
    plan.chosen = chosen;
    ptrdiff_t work = a->rows * a->heads * count * (a->key_width + a->value_width);
    return run(attend_chosen_task, &plan, a->rows * plan.blocks, work, attend_scratch(a));
}

static ptrdiff_t seen_by(const Indexing *x, ptrdiff_t row) { return x->length - x->rows + row + 1; }

// All rows take one span of keys before the next, while it is in the cache.
static void score_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const Indexing *x = call->arguments;
    ptrdiff_t row = index % x->rows, first = index / x->rows * INDEX_SPAN;
    call->variant->score_positions(x, row, first, least(first + INDEX_SPAN, seen_by(x, row)),
                                   scratch_of(call, thread));
}

// Integers in the order of the scores. Both zeros are one, and a NaN has a place too.
static inline uint32_t rank_of(float score) {
    uint32_t bits;
    score += 0.0f;
    memcpy(&bits, &score, sizeof bits);
    return bits ^ (-(bits >> 31) | 0x80000000u);
}

// A radix select: finds the rank of the last score to keep, a digit at a time.
static void pick_task(const void *context, ptrdiff_t row, int thread) {
    enum { DIGIT = 11, DIGITS = 1 << DIGIT };
    const Indexing *x = ((const Call *)context)->arguments;
    const float *scores = x->scores + row * x->length;
    ptrdiff_t seen = seen_by(x, row), ties = x->top_k;
    uint64_t last = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        uint32_t counts[DIGITS] = {0};
        for (ptrdiff_t i = 0; i < seen; i++) {
            uint64_t leading = rank_of(scores[i]) >> shift;
            if (leading >> DIGIT == last) counts[leading % DIGITS]++;
        }
        int digit = DIGITS - 1;
        while ((ptrdiff_t)counts[digit] < ties) ties -= counts[digit--];
        last = last << DIGIT | (uint64_t)digit;
    }
    int64_t *chosen = x->chosen + row * x->top_k;
    for (ptrdiff_t i = 0; i < seen; i++) {
        uint32_t rank = rank_of(scores[i]);
        if (rank > last || (rank == last && ties-- > 0)) *chosen++ = i;
    }
}

bool run_pick_positions(const Indexing *x) {
    ptrdiff_t scores = x->rows * x->length, tasks = x->rows * ceil_div(x->length, INDEX_SPAN);
    ptrdiff_t scratch = (x->width + 1) * round_up(x->heads, 2 * MAX_LANES);
    return run(score_task, x, tasks, scores * x->heads * x->width, scratch) &&
           run(pick_task, x, x->rows, scores * RANK_WORK, 0);
}

static void convolve_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const Convolution *c = call->arguments;
    call->variant->convolve(c, index * SPAN, least(SPAN, c->channels - index * SPAN));
}

bool run_convolve(const Convolution *c) {
    ptrdiff_t work = c->rows * c->channels * (c->taps + ACTIVATION_WORK);
    return c->rows == 0 || run(convolve_task, c, ceil_div(c->channels, SPAN), work, 0);
}

static void delta_rule_task(const void *context, ptrdiff_t head, int thread) {
    const Call *call = context;
    call->variant->delta_rule(call->arguments, head, scratch_of(call, thread));
}

bool run_delta_rule(const DeltaRule *rule) {
    ptrdiff_t work = 4 * rule->rows * rule->heads * rule->width * rule->width;
    return run(delta_rule_task, rule, rule->heads, work, delta_scratch(rule));
}
