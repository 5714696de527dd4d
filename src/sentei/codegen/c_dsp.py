"""The DSP instructions of the Cortex-M4, M7 and M33 as C helpers, each with a plain form that gives the same bits."""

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
    __asm__("{assembly}" : "=r"(result) : {operands});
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
        "sum + (int16_t)a * (int16_t)b + (a >> 16) * (b >> 16)",
    ),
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
