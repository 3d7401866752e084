// Compiles every kernel for the variant that includes this file.
#pragma once

#include "attention.h"
#include "delta_rule.h"
#include "elementwise.h"
#include "indexer.h"
#include "product.h"

const Variant VARIANT = {
    .name = VARIANT_NAME,
    .stage = stage,
    .product = product,
    .glu = glu,
    .mix = mix,
    .attend = attend,
    .score_positions = score_positions,
    .convolve = convolve,
    .delta_rule = delta_rule,
};
