// Cuts the operations that read no weight matrix into tasks.
#include "threads.h"
#include "variant.h"

enum {
    SPAN = 1024,          // floats in an elementwise task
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
} AttentionPlan;

static void attend_task(const void *context, ptrdiff_t index, int thread) {
    const Call *call = context;
    const AttentionPlan *plan = call->arguments;
    // Late queries see the most keys. They go first, so that the last tasks are short.
    ptrdiff_t first = (plan->blocks - 1 - index % plan->blocks) * plan->block;
    call->variant->attend(plan->attention, index / plan->blocks, first,
                          least(plan->block, plan->queries - first), scratch_of(call, thread));
}

bool run_attend(const Attention *a) {
    AttentionPlan plan = {.attention = a, .queries = a->rows * (a->heads / a->groups)};
    if (plan.queries == 0) return true;
    // Large blocks read the keys less often, but every thread needs some. Six fills any tile.
    ptrdiff_t wanted = ceil_div(2 * threads_count(), a->groups);
    plan.block = least(QUERY_BLOCK, round_up(ceil_div(plan.queries, wanted), 6));
    plan.blocks = ceil_div(plan.queries, plan.block);
    ptrdiff_t work = a->rows * a->heads * a->length * (a->key_width + a->value_width);
    return run(attend_task, &plan, a->groups * plan.blocks, work, attend_scratch(a));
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
