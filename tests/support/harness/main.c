// The harness's arrays and comparisons, and its loop over the variants.
#include "harness.h"

static const char *kernel;
static void *allocations[64];
static int allocated;

static void require(bool holds, const char *complaint) {
    if (holds) return;
    fprintf(stderr, "%s, %s: %s\n", selected_variant(), kernel, complaint);
    exit(1);
}

void require_close(double actual, double expected) {
    require(fabs(actual - expected) <= 2e-5 * (1 + fabs(expected)), "differs from the reference");
}

void require_same(const float *a, const float *b, ptrdiff_t count) {
    require(memcmp(a, b, count * sizeof(float)) == 0, "a row alone has other bits");
}

void begin(const char *name) {
    while (allocated) free(allocations[--allocated]);
    kernel = name;
}

void *allocate(ptrdiff_t bytes) { return allocations[allocated++] = malloc(bytes); }

uint32_t random_bits(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

float *floats(ptrdiff_t count) {
    float *values = allocate(count * sizeof(float));
    EACH(i, count) values[i] = (int32_t)random_bits() * 0x1p-31f;
    return values;
}

float *copy_of(const float *values, ptrdiff_t count) {
    return memcpy(allocate(count * sizeof(float)), values, count * sizeof(float));
}

double sigmoid(double x) { return 1 / (1 + exp(-x)); }

double dot(const float *a, const float *b, ptrdiff_t count) {
    double sum = 0;
    EACH(i, count) sum += (double)a[i] * b[i];
    return sum;
}

// Prints the name of each variant that passed. An argument names the only one to check.
int main(int count, char **arguments) {
    kernels_init();
    threads_set_count(3);
    for (int i = 0; variant_name(i); i++) {
        if (count > 1 && strcmp(arguments[1], variant_name(i)) != 0) continue;
        select_variant(variant_name(i));
        check_products();
        check_sequences();
        begin(NULL);
        puts(selected_variant());
    }
    return 0;
}
