// One call of the `accumulate` op, as every device's kernel receives it.
#pragma once

#include <cstdint>

#include "core/binning.h"
#include "core/moments.h"
#include "core/portable.h"
#include "core/site_state.h"
#include "core/view.h"

namespace hx {

// Where a pass adds its results. Every pointer leads to the input's device.
struct Accumulation {
  Moments* moments;
  Histogram histogram;
  Moments* channels;        // One per channel of the view, or null.
  SiteState* site;          // The one that `moments` is the running step of, or null.
  int64_t order;            // This observation's number, or 0 to note no onset.
  const float* loss_scale;  // A GradScaler's, to take out of the values, or null.

  HX_HOST_DEVICE bool paused() const { return site && site->paused; }

  // What to multiply each value by, rounded as GradScaler rounds it.
  HX_HOST_DEVICE float factor() const {
    return loss_scale ? static_cast<float>(1.0 / *loss_scale) : 1.0f;
  }

  // The caller must hold `moments` exclusively.
  HX_HOST_DEVICE void commit(const Moments& added) const {
    *moments = merged(*moments, added);
    // A scaler overflows on purpose and then backs off. At 1, the scale is not the cause.
    if (!site || (loss_scale && *loss_scale > 1)) return;
    note_onset(site->nan_or_posinf, added.nan + added.posinf, order);
    note_onset(site->neginf, added.neginf, order);
  }
};

// One of the tensors in a call of `accumulate_many`. They have no mask and no channels, and share
// their kind of record, their bins and their loss scale.
struct Observation {
  Layout input;
  Accumulation into;
};

}  // namespace hx
