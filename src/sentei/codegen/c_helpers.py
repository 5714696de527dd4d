"""The instructions that C has no operator for, each as a few lines that a file includes only if it uses them.

To give the builder a new instruction, add a row to `HELPERS` under the instruction's name: it is printed as a call.
Each row must also work on a compiler that is neither GCC nor Clang, and on a processor without the instruction.
"""

import string

from sentei.codegen.c_dsp import DSP_HELPERS


def _wrapping(name: str, sign: str, bits: int) -> str:
    signed, unsigned = f"int{bits}_t", f"uint{bits}_t"
    body = f"return ({signed})(({unsigned})a {sign} ({unsigned})b);"
    return f"static inline {signed} {name}{bits}({signed} a, {signed} b) {{ {body} }}"


def _truncating(bits: int) -> str:
    limit = f"{2.0 ** (bits - 1):.1f}f"
    return f"""\
/* A plain cast is undefined for values that do not fit. */
static inline int{bits}_t to_int{bits}(float x)
{{
    return x > -{limit} && x < {limit} ? (int{bits}_t)x : INT{bits}_MIN;
}}"""


def float_fences(counts: list[int]) -> str:
    lines = [
        "/* READY_n: these values are in registers before anything that follows starts. It emits no code.",
        " * A Cortex-M4 overlaps neighbouring loads, and stalls if a float result is needed straight away. */",
        "#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)",
        '#define FPU(x) "t"(x)',
        '#define READY(...) __asm__ volatile("" : : __VA_ARGS__ : "memory")',
        "#else",
        "#define READY(...) ((void)0)",
        "#endif",
    ]
    for count in counts:
        names = string.ascii_lowercase[:count]
        head, body = f"#define READY_{count}({', '.join(names)})", ", ".join(f"FPU({x})" for x in names)
        lines.append(head + (" \\\n    " if count > 8 else " ") + f"READY({body})")
    return "\n".join(lines)


_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}

HELPERS = {
    **DSP_HELPERS,
    **{f"{name}{bits}": _wrapping(name, sign, bits) for name, sign in _WRAPPING.items() for bits in (32, 64)},
    **{f"to_int{bits}": _truncating(bits) for bits in (32, 64)},
    "FLOAT_INFINITY": """\
#if defined(__clang__) && __FINITE_MATH_ONLY__
/* Under -ffast-math Clang discards an infinite constant, so the largest float stands in for it. */
#define FLOAT_INFINITY 3.4028235e+38f
#define FLOAT_NAN 0.0f
#elif defined(__GNUC__)
#define FLOAT_INFINITY __builtin_inff()
#define FLOAT_NAN __builtin_nanf("")
#else
#include <math.h> /* for two constants; nothing is linked */
#define FLOAT_INFINITY INFINITY
#define FLOAT_NAN NAN
#endif""",
    "END_OF_LOADS": """\
/* A Cortex-M4 overlaps neighbouring loads. This stops the compiler from moving arithmetic between them. */
#if defined(__GNUC__) && defined(__arm__)
#define END_OF_LOADS() __asm__ volatile("" ::: "memory")
#else
#define END_OF_LOADS() ((void)0)
#endif""",
    "PREFETCH": """\
/* The place may lie outside the array, where a pointer may not go. */
#define PREFETCH(array, i) __builtin_prefetch((const void *)((uintptr_t)(array) + (i) * sizeof *(array)), 0, 2)""",
    "bits_of": """\
static inline int32_t bits_of(float x)
{
    union { float value; int32_t bits; } both;
    both.value = x;
    return both.bits;
}""",
    "float_of": """\
static inline float float_of(int32_t bits)
{
    union { float value; int32_t bits; } both;
    both.bits = bits;
    return both.value;
}""",
    "opaque": """\
/* x, hidden from the optimiser: -ffast-math would otherwise regroup sums whose rounding is intended. */
static inline float opaque(float x)
{
#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)
    __asm__("" : "+t"(x));
#elif defined(__GNUC__) && defined(__SSE2__)
    __asm__("" : "+x"(x));
#elif defined(__GNUC__)
    __asm__("" : "+r"(x));
#else
    volatile float kept = x;
    x = kept;
#endif
    return x;
}""",
    "magnitude": """\
static inline float magnitude(float x)
{
#if defined(__GNUC__)
    return __builtin_fabsf(x);
#else
    return x <= 0.0f ? 0.0f - x : x;
#endif
}""",
    "square_root": """\
/* Correctly rounded: by the FPU where it is an Arm, and otherwise one bit at a time. */
static inline float square_root(float x)
{
#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)
    __asm__("vsqrt.f32 %0, %1" : "=t"(x) : "t"(x));
    return x;
#else
    union { float value; int32_t bits; } both;
    both.value = x;
    if (both.bits <= 0 || both.bits >= 0x7F800000) {
        both.bits = both.bits < 0 && both.bits != INT32_MIN ? 0x7FC00000 : both.bits; /* NaN if it is negative */
        return both.value;
    }
    int32_t exponent = both.bits >> 23, rest = both.bits & 0x7FFFFF, root = 0;
    if (exponent > 0) {
        rest |= 0x800000;
    } else {
        for (exponent = 1; rest < 0x800000; exponent--) {
            rest <<= 1;
        }
    }
    exponent += 127;
    rest <<= 1 + (exponent & 1);
    for (int32_t bit = 1 << 24; bit > 0; bit >>= 1) {
        if (2 * root + bit <= rest) {
            rest -= 2 * root + bit;
            root += bit;
        }
        rest <<= 1;
    }
    both.bits = ((exponent / 2 - 1) << 23) + ((root + 1) >> 1);
    return both.value;
#endif
}""",
    "load_word": """\
/* Four bytes of narrower values, on a little-endian processor. */
static inline int32_t load_word(const void *from)
{
#if defined(__GNUC__)
    int32_t word;
    __builtin_memcpy(&word, from, sizeof word);
    return word;
#else
    const unsigned char *bytes = (const unsigned char *)from;
    return (int32_t)(bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24);
#endif
}""",
}
