// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Picks the architecture. Its `step.h` applies rules, its `lookahead.h` reads instructions, and its `start.h`
// a task's registers.
#pragma once

#if defined(ARCH_x86_64)
#include "arch/x86_64/step.h"
// It builds on the other.
#include "arch/x86_64/lookahead.h"
#ifdef __BPF__
#include "arch/x86_64/start.h"
#endif
#else
#error "profcol cannot walk the stacks of this architecture"
#endif
