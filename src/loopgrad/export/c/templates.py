"""The fixed text of the exported header and source file. ``source`` fills in each ``$word``.

``$name`` is the prefix of all that the header declares, and ``$x`` and ``$y`` are the C types of the arrays.
"""

from string import Template

HEADER = Template("""\
/* Written by loopgrad. The code allocates nothing, takes no lock, and needs only libm. */
#ifndef ${name}_H_INCLUDED
#define ${name}_H_INCLUDED

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$macros

/* All that changes. Each stream needs its own, and ${name}_reset before its first step. */
typedef struct {
$fields
    int error; /* 0, or the bits above of all that has gone wrong since the last reset */
} ${name}_state;

void ${name}_reset(${name}_state *state);
/* Reads one x and writes one y. They may be the same array. */
void ${name}_step(${name}_state *state, const $x *x, $y *y);
/* The same for many steps, whose xs and ys lie one after another. */
void ${name}_run(${name}_state *state, const $x *xs, $y *ys, size_t steps);
$more
#ifdef __cplusplus
}
#endif

#endif
""")
SOURCE = Template("""\
/* Written by loopgrad. For speed, compile with -O3 and for your processor (-march=native). */
#include "$header"

#include <float.h>
#include <math.h>
#include <string.h>

/* A decaying state reaches subnormal numbers, on which an x86 stalls. It is told to take them as 0 during
   each call. Elsewhere the state is flushed after each step. */
#if defined(__SSE2_MATH__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#include <xmmintrin.h>
#define FLUSHES_ITSELF 0x8040u
#endif

#ifdef __GNUC__
#define ALIGNED __attribute__((aligned(64)))
#else
#define ALIGNED
#endif

$functions

$constants

static void advance(${name}_state *state, const $x *x, $y *y) {
    (void)state, (void)x, (void)y;
$step
}

void ${name}_reset(${name}_state *state) {
$reset
}

void ${name}_run(${name}_state *state, const $x *xs, $y *ys, size_t steps) {
#ifdef FLUSHES_ITSELF
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | FLUSHES_ITSELF);
#endif
    for (size_t t = 0; t < steps; t++)
        advance(state, xs + t * ${name}_INPUTS, ys + t * ${name}_OUTPUTS);
#ifdef FLUSHES_ITSELF
    _mm_setcsr(mode);
#endif
}

void ${name}_step(${name}_state *state, const $x *x, $y *y) {
    ${name}_run(state, x, y, 1);
}
$more""")

# For a model that needs whole sequences. It copies all but the last input into the state, and takes one step.
CLASSIFY_HEAD = Template("void ${name}_classify(${name}_state *state, const $x *xs, $y *y, size_t steps)")
CLASSIFY_BODY = Template(""" {
    ${name}_reset(state);
    const bool fits = steps >= 1 && steps <= ${name}_MAX_STEPS;
    if (fits && $accepted) {
        memcpy(state->state_seen, xs, (steps - 1) * ${name}_INPUTS * sizeof *xs);
        state->state_count = (int64_t)steps - 1;
        ${name}_step(state, xs + (steps - 1) * ${name}_INPUTS, y);
    } else {
        state->error = fits ? ${name}_NOT_FINITE : ${name}_CHECK_FAILED;
        for (int i = 0; i < ${name}_OUTPUTS; i++)
            y[i] = NAN;
    }
}
""")
