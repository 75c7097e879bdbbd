#pragma once

#include "core/binning.h"
#include "core/moments.h"
#include "core/view.h"
#include "cpu/context.h"

namespace hx::cpu {

// Adds every element of `view` to `moments` and `histogram`, in one pass.
void accumulate(const Context& context, const View& view, Moments& moments,
                const Histogram& histogram);

}  // namespace hx::cpu
