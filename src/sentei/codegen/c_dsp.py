"""The Cortex-M instructions of int8 models as C helpers, each with a plain form that gives the same bits."""

_HAS_DSP = "#if defined(__GNUC__) && defined(__ARM_FEATURE_DSP)"


def _instruction(name: str, about: str, parameters: str, assembly: str, plain: str) -> str:
    signature = ", ".join(f"int32_t {each}" for each in parameters.split())
    operands = ", ".join(f'"r"({each})' for each in parameters.split())
    return f"""\
/* {about} */
static inline int32_t {name}({signature})
{{
{_HAS_DSP}
    int32_t result;
    __asm__ volatile("{assembly}" : "=r"(result) : {operands});
    return result;
#else
    return {plain};
#endif
}}"""


def _bytes(shift: int) -> str:
    low, high = (f"(int8_t)(word >> {n})" if n else "(int8_t)word" for n in (shift, shift + 16))
    return f"(int32_t)((uint16_t){low} | (uint32_t){high} << 16)"


DSP_HELPERS = {
    "dot_pairs": _instruction(
        "dot_pairs",
        "sum, plus the products of the two low and the two high int16 halves.",
        "a b sum",
        "smlad %0, %1, %2, %3",
        "sum + (int32_t)(int16_t)a * (int16_t)b + (a >> 16) * (b >> 16)",
    ),
    "dot_pairs_long": f"""\
/* sum, plus the products of the two low and the two high int16 halves, in 64 bits. */
static inline int64_t dot_pairs_long(int32_t a, int32_t b, int64_t sum)
{{
{_HAS_DSP}
    __asm__ volatile("smlald %Q0, %R0, %1, %2" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
#else
    return sum + (int32_t)(int16_t)a * (int16_t)b + (a >> 16) * (b >> 16);
#endif
}}""",
    "even_bytes": _instruction("even_bytes", "Bytes 0 and 2 as int16 halves.", "word", "sxtb16 %0, %1", _bytes(0)),
    "odd_bytes": _instruction(
        "odd_bytes", "Bytes 1 and 3 as int16 halves.", "word", "sxtb16 %0, %1, ror #8", _bytes(8)
    ),
    "mul_high": _instruction(
        "mul_high",
        "x * factor / 65536, rounded down, for a factor that fits 16 bits.",
        "x factor",
        "smulwb %0, %1, %2",
        "(int32_t)(((int64_t)x * (int16_t)factor) >> 16)",
    ),
    "multiply_add": """\
/* sum + a * b. A Cortex-M0+ can add to any of its registers, which compilers are slow to see. */
static inline int32_t multiply_add(int32_t a, int32_t b, int32_t sum)
{
#if defined(__GNUC__) && defined(__ARM_ARCH_6M__)
    __asm__ volatile(".syntax unified\\n muls %1, %2, %1\\n add %0, %1" : "+&r"(sum), "+l"(a) : "l"(b) : "cc");
    return sum;
#else
    return sum + a * b;
#endif
}""",
    "truncated": """\
/* x, rounded towards zero, and held within a million or so. */
static inline int32_t truncated(float x)
{
#if defined(__GNUC__) && defined(__arm__) && defined(__ARM_FP)
    int32_t result;
    __asm__("vcvt.s32.f32 %1, %1\\n vmov %0, %1\\n ssat %0, #21, %0" : "=r"(result), "+t"(x));
    return result;
#else
    return x > -1048576.0f ? x < 1048575.0f ? (int32_t)x : 1048575 : -1048576;
#endif
}""",
    "saturate": f"""\
/* x, held within a signed number of so many bits. */
{_HAS_DSP}
#define saturate(x, bits) ((int32_t)__builtin_arm_ssat(x, bits))
#else
static inline int32_t saturate(int32_t x, int bits)
{{
    const int32_t edge = (int32_t)1 << (bits - 1);
    return x < -edge ? -edge : x >= edge ? edge - 1 : x;
}}
#endif""",
}
