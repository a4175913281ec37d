// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Picks the architecture. Its `step.h` applies rules, its `lookahead.h` reads instructions, and its `start.h`
// a task's registers.
#pragma once

#if defined(ARCH_x86_64)
#include "arch/x86_64/lookahead.h"
#ifdef __BPF__
#include "arch/x86_64/start.h"
#endif
#elif defined(ARCH_aarch64)
#include "arch/aarch64/lookahead.h"
#ifdef __BPF__
#include "arch/aarch64/start.h"
#endif
#endif
