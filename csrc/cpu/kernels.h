// The CPU side of each op.
#pragma once

#include <vector>

#include "core/accumulation.h"
#include "core/difference.h"
#include "core/paired_views.h"
#include "core/ring.h"
#include "core/site_state.h"
#include "core/view.h"
#include "cpu/context.h"

namespace hx::cpu {

// Adds what the mask keeps of a view in memory order, in one pass.
void accumulate(const Context& context, const View& view, const Accumulation& into);

void accumulate_many(const Context& context, const std::vector<Observation>& observations);

void difference(const Context& context, const PairedViews& views, Difference* result);

void end_step(const SiteTable& table, int64_t every);

// Copies a view in index order.
void store(const Context& context, const View& view, const RingWrite& write);

}  // namespace hx::cpu
