// What a monitor keeps for one site on one device, and how a step ends.
#pragma once

#include <cstdint>

#include "core/moments.h"
#include "core/portable.h"

namespace hx {

// When a kind of non-finite value first appeared. Observations are numbered from 1 in the order in
// which they were launched, and 0 means never.
struct Onset {
  int64_t order_in_running_step;
  int64_t order;
  int64_t step;
  // The site's counts in that step, which its history may have dropped by the time they are read.
  int64_t nan;
  int64_t posinf;
  int64_t neginf;
};

// All zeros is a site that has seen nothing, in step 0. kernels/site_state.py mirrors this.
struct SiteState {
  Moments running;  // The step that has not ended yet.
  Moments ended;
  Onset nan_or_posinf;
  Onset neginf;     // Apart, because masks use it on purpose.
  int64_t entries;  // How many history entries were ever written.
  int64_t step;
  int64_t paused;  // Non-zero in a step that is not recorded.
};

struct HistoryEntry {
  int64_t step;
  Moments moments;
};

constexpr int64_t kSiteStateWords = sizeof(SiteState) / sizeof(int64_t);

// One call of end_step covers `count` sites, each with a ring of `length` history entries.
struct SiteTable {
  SiteState* sites;
  HistoryEntry* history;
  int64_t count;
  int64_t length;
};

HX_HOST_DEVICE void note_onset(Onset& onset, int64_t count, int64_t order) {
  if (count && !onset.order_in_running_step) onset.order_in_running_step = order;
}

HX_HOST_DEVICE void settle_onset(Onset& onset, int64_t step, const Moments& running) {
  if (!onset.order && onset.order_in_running_step) {
    onset = {0, onset.order_in_running_step, step, running.nan, running.posinf, running.neginf};
  }
  onset.order_in_running_step = 0;
}

// Only steps that are a multiple of `every` are recorded.
HX_HOST_DEVICE void end_step(const SiteTable& table, int64_t index, int64_t every) {
  SiteState& site = table.sites[index];
  const Moments& running = site.running;
  if (running.finite | running.nan | running.posinf | running.neginf) {
    if (table.length) {
      const int64_t place = static_cast<uint64_t>(site.entries++) % table.length;
      table.history[index * table.length + place] = {site.step, running};
    }
    site.ended = merged(site.ended, running);
    settle_onset(site.nan_or_posinf, site.step, running);
    settle_onset(site.neginf, site.step, running);
    site.running = Moments{};
  }
  site.paused = ++site.step % every;
}

}  // namespace hx
