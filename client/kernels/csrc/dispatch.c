// Finds the variants that this CPU runs, and fills the tables that they share.
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "threads.h"
#include "variant.h"

_Alignas(64) float mxfp4_values[256][16];
_Alignas(64) uint8_t mxfp4_bytes[256][2][16];
_Alignas(64) float fp8_values[256];
_Alignas(64) uint8_t packed_highs[128][16];

static const Variant *usable[4];
static int usable_count;
static _Atomic(const Variant *) current;

#if defined(__x86_64__)
#include <cpuid.h>

static void find_vector_variants(void) {
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    const unsigned ymm_state = 0x06, zmm_state = 0xe6;
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return;
    // The system must also save the wide registers.
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW;
    if ((b & avx512) == avx512 && (saved & zmm_state) == zmm_state)
        usable[usable_count++] = &avx512_variant;
    if ((saved & ymm_state) == ymm_state) usable[usable_count++] = &avx2_variant;
}
#elif defined(__aarch64__)
static void find_vector_variants(void) { usable[usable_count++] = &neon_variant; }
#else
static void find_vector_variants(void) {}
#endif

static void fill_mxfp4_tables(void) {
    static const float magnitudes[8] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    for (int scale = 0; scale < 256; scale++) {
        for (int code = 0; code < 16; code++) {
            float value = ldexpf(magnitudes[code & 7], scale - 127) * (code & 8 ? -1.0f : 1.0f);
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            mxfp4_values[scale][code] = value;
            mxfp4_bytes[scale][0][code] = (uint8_t)(bits >> 16);
            mxfp4_bytes[scale][1][code] = (uint8_t)(bits >> 24);
        }
    }
}

// E4M3 has no infinity, and one NaN for each sign.
static void fill_fp8_table(void) {
    for (int code = 0; code < 128; code++) {
        int exponent = code >> 3, fraction = code & 7;
        float value = exponent ? ldexpf(8 + fraction, exponent - 10) : ldexpf(fraction, -9);
        fp8_values[code] = code == 127 ? NAN : value;
        fp8_values[128 + code] = -fp8_values[code];
    }
}

void kernels_init(void) {
    if (usable_count) return;
    fill_mxfp4_tables();
    fill_fp8_table();
    for (int i = 0; i < 128 * 16; i++) packed_highs[i / 16][i % 16] = i / 16 + i % 8 + (i & 8) * 16;
    find_vector_variants();
    usable[usable_count++] = &portable_variant;
    current = usable[0];
    threads_init();
}

const char *variant_name(int index) { return index < usable_count ? usable[index]->name : NULL; }

bool select_variant(const char *name) {
    for (int i = 0; i < usable_count; i++) {
        if (strcmp(usable[i]->name, name) == 0) {
            current = usable[i];
            return true;
        }
    }
    return false;
}

const Variant *current_variant(void) { return current; }

const char *selected_variant(void) { return current_variant()->name; }
